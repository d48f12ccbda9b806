"""Conversion of a table's rows to examples for one program."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dspy
import numpy as np

from dspy_l2i.data.fields import NO_DEFAULT, InputField, ProgramFields
from dspy_l2i.data.tables import Table, decode_feature, get_class_names
from dspy_l2i.errors import SetupError
from dspy_l2i.evaluation.exact_match import convert_value, parse_collection
from dspy_l2i.evaluation.labels import allows_none
from dspy_l2i.program.rendering import is_missing, truncate, unwrap_value

_ABSENT = object()  # a cell that its row lacks


def convert_table(table: Table, name: str, fields: ProgramFields, *, is_default_metric: bool) -> list[dspy.Example]:
    """Return an example for each row of the argument `name`.

    The default metric reads only a program's outputs, so other columns are dropped where those are declared. An empty
    label cell is None, unless the default metric would then expect a None that the output's type excludes.
    """
    if not table.rows:
        return []
    needs_outputs = is_default_metric and fields.is_declared
    _check_columns(table, name, fields, needs_outputs)
    annotations = fields.outputs | {column: field.annotation for column, field in fields.inputs.items()}
    columns = [column for column in table.columns if column in annotations or not needs_outputs]
    cells = {column: _read_column(table, column, annotations.get(column, Any)) for column in columns}
    inputs = [column for column in columns if column in fields.inputs]
    if not any(fields.inputs[column].default is not NO_DEFAULT for column in inputs):
        _check_rows([cells[column] for column in inputs], _is_empty, f"no input in {inputs}", name)
    for column in inputs:
        cells[column] = _convert_inputs(cells[column], fields.inputs[column], column, name)
    labels = [column for column in columns if column in fields.outputs and column not in inputs]
    required = [column for column in columns if column not in inputs and not allows_none(annotations.get(column, str))]
    without_none = {column: [_ABSENT if cell is None else cell for cell in cells[column]] for column in required}
    if labels:
        problem = f"no label in {labels}: the cell is empty, or is a ClassLabel of -1"
        _check_rows([(cells | without_none)[column] for column in labels], _is_absent, problem, name)
    cells |= without_none if is_default_metric else {}
    rows = (zip(cells, row, strict=True) for row in zip(*cells.values(), strict=True))
    return [dspy.Example({key: cell for key, cell in row if cell is not _ABSENT}).with_inputs(*inputs) for row in rows]


def _check_columns(table: Table, name: str, fields: ProgramFields, needs_outputs: bool) -> None:
    present = f"Its columns are {truncate(str(table.columns), 400)}."
    missing = [column for column, field in fields.inputs.items() if field.is_required and column not in table.columns]
    if not fields.inputs:
        raise SetupError(
            f"Cannot tell which columns of {name} are inputs. Name them as parameters of the program's forward."
        )
    if missing or fields.inputs.keys().isdisjoint(table.columns):
        raise SetupError(
            f"{name} has no column for the program's inputs {missing or list(fields.inputs)}. {present} "
            "Name a column after each input."
        )
    if needs_outputs and fields.outputs and fields.outputs.keys().isdisjoint(table.columns):
        raise SetupError(
            f"{name} has no column for the program's outputs {list(fields.outputs)}. {present} "
            "Name the label column after the output, or pass metric=."
        )


def _check_rows(columns: list[list[Any]], is_invalid: Callable[[Any], bool], problem: str, name: str) -> None:
    """Refuse the rows whose cells in `columns` are all invalid."""
    if indices := [index for index, row in enumerate(zip(*columns, strict=True)) if all(map(is_invalid, row))]:
        raise SetupError(
            f"Row {indices[0]} of {name}, counted from 0, has {problem}. "
            f"Fill in or remove such rows ({len(indices):,} of {len(columns[0]):,})."
        )


def _is_absent(cell: Any) -> bool:
    return cell is _ABSENT


def _is_empty(cell: Any) -> bool:
    return cell is None or cell is _ABSENT


def _read_column(table: Table, column: str, annotation: Any) -> list[Any]:
    cells, feature = [row.get(column, _ABSENT) for row in table.rows], table.features.get(column)
    if class_names := get_class_names(feature):
        cells = [_ABSENT if isinstance(cell, int) and cell < 0 else cell for cell in cells]
    if feature is not None and not _takes_indices(annotation, class_names):
        cells = [decode_feature(cell, feature) for cell in cells]
    return [_to_builtin(cell) for cell in cells]


def _takes_indices(annotation: Any, class_names: list[str]) -> bool:
    """Return whether a field can hold a class index, and none of `class_names`. Either class may mean True."""

    def can_hold(value: Any) -> bool:
        return any(convert_value(each, annotation) is not None for each in (value, [value]))

    return bool(class_names) and annotation is not bool and can_hold(0) and not any(map(can_hold, class_names))


def _to_builtin(value: Any) -> Any:
    """Replace NumPy values with built-in ones, and missing values with None, at any depth."""
    if type(value) in (str, int, bool):
        return value
    if is_missing(value):
        return None
    if isinstance(value, np.floating):
        return float(str(value))  # `float` would widen float32 0.1 to 0.10000000149011612
    if isinstance(value, np.ndarray | np.generic):
        value = unwrap_value(value)
    if type(value) is dict:
        return {key: _to_builtin(item) for key, item in value.items()}
    return [_to_builtin(item) for item in value] if type(value) is list else value


def _convert_inputs(cells: list[Any], field: InputField, column: str, name: str) -> list[Any]:
    """Convert `cells` to the type of `field`. An empty cell becomes its default, None or empty text."""
    if field.is_required:
        _check_rows([cells], _is_absent, f"no input {column!r}", name)
    if field.default is not NO_DEFAULT:
        replacement = field.default
    elif field.annotation is not Any and allows_none(field.annotation):
        replacement = None
    elif field.annotation is str or (field.annotation is Any and any(isinstance(cell, str) for cell in cells)):
        replacement = ""  # pandas reads empty text as NaN
    else:
        replacement = None
        _check_rows([cells], _is_empty, f"an empty cell for the input {column!r}, which is not optional", name)
    convert = partial(_convert_input, field.annotation)
    return [replacement if _is_empty(cell) else convert(cell) for cell in cells]


def _convert_input(annotation: Any, value: Any) -> Any:
    """Return `value` as an instance of `annotation`, or unchanged if it is not valid for that type."""
    if annotation in (str, Any):
        return str(value) if annotation is str and isinstance(value, int | float) else value
    if annotation is dspy.Image and not isinstance(value, dspy.Image | dict):
        try:
            return dspy.Image(value)  # a URL, bytes, or the PIL image of a Hugging Face dataset
        except ValueError as error:
            raise SetupError(f"A cell of an image input is invalid: {truncate(str(error), 400)}") from error
    converted = convert_value(value, annotation)
    if converted is None:
        converted = convert_value(parse_collection(value), annotation)
    return value if converted is None else converted
