"""Read an optimizer as a user names it: `any=torch.optim:SGD,lr=0.1`. No torch is imported."""

import ast
from dataclasses import dataclass

from hwbench.errors import InputError, quote
from hwbench.results.common import UNKNOWN_RULE
from hwsuites.importing import is_import_name

_LONGEST = 500
_CONSTANTS = {"true": True, "false": False, "none": None}
_EXAMPLE = "torch.optim:SGD,lr=0.1,momentum=0.9"


@dataclass(frozen=True)
class Named:
    # As it was written. It is empty where none was stated.
    rule: str
    # As module:Class.
    name: str
    # Each value as Python source: a literal, or a name in torch such as `torch.bfloat16`.
    arguments: dict[str, str]

    @classmethod
    def of(cls, text: str) -> "Named":
        if len(text) > _LONGEST:
            raise InputError(f"it is over {_LONGEST} characters. Name a function that builds it")
        head, _, arguments = text.partition(",")
        rule, _, name = (part.strip() for part in head.rpartition("="))
        if not is_import_name(name):
            raise InputError(
                f"name a module and its class, as in my_pkg.optim:MyAdamW or {_EXAMPLE}"
            )
        return cls(rule, name, _arguments_in(arguments))

    @property
    def is_unknown(self) -> bool:
        return self.rule == UNKNOWN_RULE

    @property
    def impl(self) -> str:
        """Its value on the `impl` axis. A known rule has an axis of its own."""
        pairs = (f"{key}={value}" for key, value in sorted(self.arguments.items()))
        return (f"{UNKNOWN_RULE}=" if self.is_unknown else "") + ",".join([self.name, *pairs])


def is_users(impl: object) -> bool:
    return ":" in str(impl)


def has_unknown_rule(impl: object) -> bool:
    return str(impl).startswith(f"{UNKNOWN_RULE}=")


def _arguments_in(text: str) -> dict[str, str]:
    try:
        call = ast.parse(f"f({text})", mode="eval").body
    except (SyntaxError, ValueError):
        call = None
    is_one_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
    if not (isinstance(call, ast.Call) and is_one_call and not call.args):
        raise InputError(f"write each argument as NAME=VALUE, as in {_EXAMPLE}")
    arguments: dict[str, str] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in arguments:
            raise InputError(f"give each argument once, as in {_EXAMPLE}")
        arguments[keyword.arg] = _source_of(keyword.arg, keyword.value)
    return arguments


def _source_of(key: str, value: ast.expr) -> str:
    """A bare word is text, since a shell takes the quotes away."""
    match value:
        case ast.Name(word):
            return repr(_CONSTANTS.get(word.casefold(), word))
        case ast.Attribute(ast.Name("torch"), name):
            return f"torch.{name}"
    try:
        ast.literal_eval(value)
    except (ValueError, TypeError):
        raise InputError(
            f"{key} is {quote(ast.unparse(value))}. Give a number, a word, a tuple or a dtype "
            "such as torch.bfloat16, or name a function that builds the optimizer"
        ) from None
    return ast.unparse(value)
