"""A quicker import of Lightning."""

import importlib.metadata
import importlib.util
import logging
import sys
from typing import Any


def defer_torchmetrics() -> None:
    """Lightning needs two of its classes, but the whole package brings in transformers and much of scipy.

    That is a quarter of a command's start. So the rest is imported when a user's callback first asks for it.
    """
    spec = None if "torchmetrics" in sys.modules else importlib.util.find_spec("torchmetrics")
    if not (spec and (loader := spec.loader)):
        return
    package: Any = importlib.util.module_from_spec(spec)
    package.__version__ = importlib.metadata.version(spec.name)
    package._logger = logging.getLogger(spec.name)
    sys.modules[spec.name] = package

    def import_the_rest(name: str) -> Any:
        del package.__getattr__
        loader.exec_module(package)
        return getattr(package, name)

    try:
        importlib.import_module("torchmetrics.utilities")  # it and the next import each other, so it comes first
        package.Metric = importlib.import_module("torchmetrics.metric").Metric
        package.MetricCollection = importlib.import_module("torchmetrics.collections").MetricCollection
        package.__getattr__ = import_the_rest
    except ImportError:  # another release may be laid out in another way
        loader.exec_module(package)
