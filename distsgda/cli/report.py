"""`distsgda report`: writes the HTML report and figures of a run or a study."""

import argparse
from pathlib import Path


def main(arguments: list[str]) -> None:
    """Run `distsgda report`."""
    parser = argparse.ArgumentParser(
        "distsgda report",
        description="Write report.html, and each figure as PDF and PNG, into a run's or a study's "
        "folder. It need not have finished.",
    )
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args(arguments).folder
    from distsgda.report.writing import write_report

    print(write_report(folder.expanduser()))
