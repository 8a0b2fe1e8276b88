"""The `oomguard` logger, which carries one line per decision."""

import logging

logger = logging.getLogger("oomguard")


class _StderrUnlessConfigured(logging.Handler):
    """Shows decisions in a script that has not set up logging, and stays quiet in one that has."""

    def emit(self, record: logging.LogRecord) -> None:
        handled = len(logger.handlers) > 1 or (logger.propagate and logging.root.handlers)
        if not handled and logging.lastResort:
            line = {"msg": f"oomguard: {record.getMessage()}"}
            logging.lastResort.emit(logging.makeLogRecord(line))


logger.addHandler(_StderrUnlessConfigured())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)
