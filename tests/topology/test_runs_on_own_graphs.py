import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest
from jobs import assert_close, assert_identical, summary
from support import SECONDS

import distsgda

GRAPH = nx.Graph([("a", "b"), ("b", "c"), ("c", "d"), ("b", "d")], name="paw")
SMALL = {
    "problem": "quadratic",
    "engine": "vectorised",
    "rounds": 4,
    "eval_every": 2,
    "progress": False,
}


def test_a_graph_from_python_trains_as_its_file_does_and_the_nodes_are_recorded(capsys):
    Path("links.csv").write_text("from,to,km\nd,b,3\nb,a,4\nb,c,1\nc,d,2\n")
    file = {"name": "file", "path": "links.csv"}
    distsgda.train(**SMALL | {"progress": True}, topology=file, out="file")
    assert "weights not used; “a” is worker 0" in capsys.readouterr().out
    distsgda.train(**SMALL, topology=GRAPH, out="python")
    assert_identical("python", "file")
    for run in map(summary, ("file", "python")):
        assert run["graph"]["nodes"] == [*"abcd"] and run["layout"]["workers"] == 4
    assert summary("python")["bounds"] == summary("file")["bounds"]


def test_a_run_resumes_on_its_own_graph_alone():
    distsgda.train(**SMALL, topology=GRAPH, out="whole")
    distsgda.train(**SMALL | {"rounds": 2}, topology=GRAPH, out="run")
    for topology, cause in ((nx.path_graph(4), "its graph differs"), ("python", "pass it")):
        with pytest.raises(distsgda.InputError, match=cause):
            distsgda.train(**SMALL, topology=topology, out="run")
    distsgda.train(**SMALL, topology=GRAPH, out="run")
    assert_identical("run", "whole")
    with pytest.raises(distsgda.InputError, match="set workers=4"):
        distsgda.train(**SMALL, topology=GRAPH, workers=5)


def test_the_format_is_a_setting():
    Path("graph.txt").write_text("0 1 2\n1 2 3\n2 3 4\n")
    file = {"name": "file", "path": "graph.txt"}
    with pytest.raises(distsgda.InputError, match=r"topology\.format=edges"):
        distsgda.train(**SMALL, topology=file)
    distsgda.train(**SMALL, topology=file | {"format": "edges"}, out="run")
    assert summary("run")["graph"]["nodes"] == [*"0123"]


@pytest.mark.parametrize("jobs", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_study_compares_graphs(jobs):
    vary = {"topology": [GRAPH, nx.cycle_graph(4), "ring"]}
    few = {"replicates": {"datasets": 2, "seeds": 1}, "workers": 4, "report": False}
    results = distsgda.study(vary=vary, jobs=jobs, **few, **SMALL).results
    means = results.groupby("topology")["consensus"].mean()
    assert means["Graph"] == means["ring"] != means["paw"]


@pytest.mark.slow
def test_under_torchrun_every_rank_passes_the_same_graph():
    Path("script.py").write_text(f"""
import os, networkx, distsgda
graph = networkx.Graph({list(GRAPH.edges)})
distsgda.train(**{SMALL}, topology=graph, out="ranks")
if os.environ["RANK"] == "1":
    graph.add_edge("a", "c")
try:
    distsgda.train(**{SMALL}, topology=graph, out="refused")
except distsgda.InputError as error:
    print(error)
""")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    job = subprocess.run([*torchrun, "script.py"], capture_output=True, text=True, timeout=SECONDS)
    assert job.stdout.count("Ranks 0 and 1 differ in graph") == 2, job.stderr
    distsgda.train(**SMALL, topology=GRAPH, out="alone")
    assert_close("ranks", "alone")
    assert summary("ranks")["graph"]["nodes"] == [*"abcd"]
