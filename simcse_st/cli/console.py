"""Logging for the command line. Results go to standard output, and log messages to standard error."""

import logging
import os
import sys
import warnings


def silence_library_logs(*, may_import: bool = True) -> None:
    """Hide the libraries' internal warnings and progress bars. Environment variables override it.

    Args:
        may_import: Whether to import the libraries. If not, a terminal still shows transformers' progress bars.
    """
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("sentence_transformers").setLevel(logging.ERROR)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    if not may_import and "transformers" not in sys.modules:
        os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        return
    import datasets
    import huggingface_hub.utils
    import transformers

    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        huggingface_hub.utils.enable_progress_bars()  # downloads and uploads can take minutes


def enable_console_logging() -> None:
    """Send this package's messages of level INFO and above to standard error."""
    logger = logging.getLogger("simcse_st")
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    logger.propagate = False
