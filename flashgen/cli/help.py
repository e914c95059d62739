"""Writes each command's help: its options in sections, and then examples."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from flashgen.cli.options import PROBLEM_SECTION

EXAMPLES = {
    "": (
        "flashgen doctor",
        "flashgen tune --model ./my-model --dry-run",
        "FLASHGEN_RECORD=calls.jsonl flashgen run train.py",
        "flashgen tune --problems calls.jsonl",
    ),
    "tune": (
        "flashgen tune --heads 32 --kv-heads 8 --seqlen 2k,8k --dtype bf16 --causal",
        "flashgen tune --model ./my-model --decode-batch 1,64 --budget 10m",
        "flashgen tune --problems calls.jsonl",
    ),
    "inspect": (
        "flashgen inspect --head-dim 64 --causal -o kernel.cu",
        "flashgen inspect --model ./my-model --dry-run",
        "flashgen inspect --model ./my-model --pick 2 --emit stats",
    ),
    "list": ("flashgen list", "flashgen list --kvcache --head-dim 128 --knobs"),
    "verify": (
        "flashgen verify --head-dim 64 --causal",
        "flashgen verify --problems calls.jsonl",
        "flashgen verify --source kernel.cu",
    ),
    "export": ("flashgen export --name my_attn -o attn --head-dim 64 --dtype bf16 --causal",),
    "bench": (
        "flashgen bench --suite decode --plot decode.png",
        "flashgen bench --model ./my-model --seqlen 8k --peers cudnn,fa3",
    ),
    "report": ("flashgen report -o searches.html", "flashgen report --kvcache"),
    "doctor": ("flashgen doctor", "flashgen doctor --report doctor.json"),
    "run": ("flashgen run train.py --epochs 3", "flashgen run -m torch.distributed.run train.py"),
    "cache": ("flashgen cache build", "flashgen cache export kernels.zip"),
    "cache build": ("flashgen cache build --device emu:h100", "flashgen cache build --problems calls.jsonl"),
    "cache export": ("flashgen cache export kernels.zip --device emu:h100",),
    "cache import": ("flashgen cache import kernels.zip",),
    "cache prune": ("flashgen cache prune --kernels --trials --dry-run",),
}

_SYNTAX = "Values may be comma lists, which multiply, and 8k is 8192. Each switch has an opposite, such as --no-causal."
_RESET = (
    "With none of these, the problem is a layer of Llama 3 8B: 32/8 heads, causal, bf16. Giving any one of them but "
    "--backward resets the others to the defaults below."
)
_FILTER = (
    "Here these are filters, so one that is left out matches everything. "
    "Only in a command that takes a problem does giving one of them reset the others to their defaults."
)
_FILTERING = "list", "report", "cache build"


def _name(context: Any) -> str:
    return str(context.command_path.partition(" ")[2])


class _Examples:
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        examples = EXAMPLES[_name(ctx)]
        with formatter.section("Examples" if examples[1:] else "Example"):
            for example in examples:  # never wrapped, so that it can be pasted
                formatter.write(f"  {example}\n")


class HelpGroup(_Examples, TyperGroup):
    """A command that has commands of its own."""


class HelpCommand(_Examples, TyperCommand):
    """Typer's plain help has no sections, and its rich help gives a switch a type and cuts long names."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(one.metavar for one in self._parameters(ctx, "argument"))]

    def _parameters(self, ctx: Any, kind: str) -> list[Any]:
        return [one for one in self.get_params(ctx) if one.param_type_name == kind]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        filtering = _name(ctx) in _FILTERING
        arguments = [(one.metavar, one.help) for one in self._parameters(ctx, "argument")]
        sections = {"Arguments": arguments} if arguments else {}
        for option in self._parameters(ctx, "option"):
            section = option.rich_help_panel or "Options"
            term = ", ".join(sorted(option.opts, key=len)) + ("" if option.is_flag else f" {option.metavar}")
            has_default = isinstance(option.show_default, str) and not (filtering and section == PROBLEM_SECTION)
            ending = f" Default: {option.show_default}." if has_default else " Required." * option.required
            sections.setdefault(section, []).append((term, option.help + ending))
        for section, rows in sections.items():
            with formatter.section(section):
                if section == PROBLEM_SECTION:
                    formatter.write_text(f"{_FILTER if filtering else _RESET} {_SYNTAX}")
                    formatter.write_paragraph()
                formatter.write_dl(rows)
