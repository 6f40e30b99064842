"""From run folders to verdicts. This needs neither torch nor W&B.

Runs pass through collecting/ and statistics/ into report.py, and on through pages/ and plots/ to outputs/.
answers.py does all of that in one call.
"""

from lm.reporting.report import Report, analyse, open_arms

__all__ = ["Report", "analyse", "open_arms"]
