# From the top of the checkout:
#
#     docker build -f docker/Dockerfile -t distsgda .
#     docker build -f docker/Dockerfile -t distsgda:cu130 --build-arg ACCELERATOR=cu130 .
FROM python:3.11-slim-bookworm

# With a C++ compiler, long runs are compiled and faster. --build-arg COMPILER= leaves it out.
ARG COMPILER=g++
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ${COMPILER} \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore
WORKDIR /opt/distsgda

# One of PyTorch's builds: cpu, or a CUDA version. Its wheels bring their own CUDA libraries.
ARG ACCELERATOR=cpu
COPY constraints.txt .
RUN pip install -c constraints.txt --no-deps \
        --index-url "https://download.pytorch.org/whl/${ACCELERATOR}" torch \
    && pip install -c constraints.txt torch

COPY . .
RUN pip install -c constraints.txt .

# A new named volume takes the owner of the folder that it is mounted on.
RUN useradd --create-home --uid 1000 distsgda \
    && install -d -o distsgda -g distsgda /home/distsgda/runs /home/distsgda/data
USER 1000
WORKDIR /home/distsgda
ENV DISTSGDA_DATA=/home/distsgda/data

ENTRYPOINT ["/opt/distsgda/launch/node.sh"]
