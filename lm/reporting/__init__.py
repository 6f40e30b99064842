"""From run folders to verdicts. Needs no torch and no W&B.

Runs pass through collecting/, statistics/ and findings/ into report.py, and on through pages/ and plots/
to outputs/. answers.py does all of that in one call.
"""

from lm.reporting.report import Report, analyse, open_arms

__all__ = ["Report", "analyse", "open_arms"]
