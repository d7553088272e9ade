"""The lines of the usual trainers. A new format is a row in this table."""

import re
from dataclasses import dataclass

from trainflow.curves.parsers import HuggingFaceParser, LineParser, MegatronParser, OpenLmParser, TorchtitanParser
from trainflow.curves.values import NUMBER

_STEP = r"(?P<step>\d{1,19})"
_FINAL_STEP = r"(?P<final_step>\d{1,19})"
_LOSS = rf"(?P<loss>{NUMBER})"


@dataclass(frozen=True)
class LogFormat:
    trainer: str
    line: str
    """It starts with plain text, which `re` finds many times faster than anything else, and stays within a line."""
    parser: type[LineParser] = LineParser

    def new_parser(self, resume_step: int | None) -> LineParser:
        return self.parser(re.compile(self.line, re.ASCII), resume_step)


FORMATS = (
    LogFormat("Hugging Face Trainer", rf"\{{'loss': '?{_LOSS}'?(?P<others>(?:, .{{0,4096}})?)\}}", HuggingFaceParser),
    LogFormat("Megatron", rf"iteration +{_STEP}/ *{_FINAL_STEP} \|(?P<fields>.*)", MegatronParser),
    LogFormat(
        "torchtitan",
        rf"step: (?<!validate step: ) *{_STEP}  loss: +{_LOSS}  (?:grad_norm: +(?P<grad_norm>\S+)  )?"
        r"memory: +(?P<memory_gib>[\d.]+)GiB\S*(?:  [tw]ps: (?P<tps>\d+))?"
        r"(?:  tflops: (?P<tflops>[\d.]+))?(?:  mfu: (?P<mfu>[\d.]+))?",
        TorchtitanParser,
    ),
    LogFormat("nanoGPT", rf"iter {_STEP}: loss {_LOSS}(?:, time (?P<step_ms>[\d.]+)ms)?(?:, mfu (?P<mfu>[\d.]+))?"),
    LogFormat(
        "open_lm",
        r"Train(?:ing exiting due to NaN value"
        r"| Epoch: (?P<epoch>\d{1,19}) \[ *(?P<samples>\d{1,19})/(?P<of>\d{1,19}) \(\d+%\)\] "
        rf"Loss: {_LOSS} .{{0,200}}Batch \(t\): (?:.{{0,200}} LR: (?P<lr>{NUMBER}))?)",
        OpenLmParser,
    ),
    LogFormat("the starter", rf"step {_STEP}/{_FINAL_STEP}  loss {_LOSS}"),
)
