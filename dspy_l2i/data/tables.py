"""Reading of the user's data into rows. pandas and `datasets` are recognized by class name, and never imported."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import dspy
import numpy as np

from dspy_l2i.errors import SetupError

BATCH_SIZE = 1000


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[dict[str, Any]]  # a row may lack a column
    features: Mapping[str, Any] = field(default_factory=dict)  # of a Hugging Face dataset, by column


def read_data(source: Any, name: str, max_count: int) -> Table | list[Any]:
    """Return up to `max_count` rows of the argument `name` as a `Table`, or as a list if they are not dicts."""
    if has_class(source, "pandas", "DataFrame"):
        return _read_frame(source.head(max_count), name)
    if has_class(source, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise SetupError(
            f"{name} is a {type(source).__name__} with the splits {list(source)}. "
            f"Pass one of them, such as {name}=dataset[{next(iter(source), 'train')!r}]."
        )
    if has_class(source, "datasets", "Dataset", "IterableDataset"):
        return _create_table(list(islice(_iterate_dataset(source), max_count)), name, source.features or {})
    if not isinstance(source, Iterable) or isinstance(source, str | bytes | Mapping | dspy.Example):
        raise SetupError(
            f"{name} must be a list of dspy.Example or of dicts, a pandas DataFrame or a Hugging Face Dataset, "
            f"not {type(source).__name__}."
        )
    items = list(islice(source, max_count))
    return _create_table(items, name, {}) if items and isinstance(items[0], Mapping) else items


def has_class(value: Any, package: str, *class_names: str) -> bool:
    """Return whether `value` is an instance of one of the classes `class_names` of `package`."""
    bases = type(value).__mro__
    return any(base.__name__ in class_names and base.__module__.partition(".")[0] == package for base in bases)


def _create_table(rows: list[Any], name: str, features: Mapping[str, Any]) -> Table:
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise SetupError(f"{name}[{index}] has the type {type(row).__name__}, but {name}[0] is a dict.")
    rows = [{str(key): value for key, value in row.items()} for row in rows]
    return Table(list(dict.fromkeys(column for row in rows for column in row)), rows, features)


def _read_frame(frame: Any, name: str) -> Table:
    """A named level of the index is a column. Columns are read one by one, because a row has a single dtype."""
    frame = frame.reset_index([level for level in frame.index.names if level is not None and level not in frame])
    columns = [str(column) for column in frame.columns]
    if repeated := [column for column, count in Counter(columns).items() if count > 1]:
        raise SetupError(f"{name} has several columns named {repeated[0]!r}. Keep one of them.")
    # pandas stores a column of integers as floats if a cell is empty.
    arrays = [
        (each.convert_dtypes() if each.dtype == float and each.hasnans else each).array for _, each in frame.items()
    ]
    return Table(columns, [dict(zip(columns, cells, strict=True)) for cells in zip(*arrays, strict=True)])


def _iterate_dataset(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield rows of Python values, whatever the dataset's tensor format. A user's transform is kept."""
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    for batch in (dataset if has_transform else dataset.with_format(None)).iter(BATCH_SIZE):
        yield from (dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True))


def get_class_names(feature: Any) -> list[str]:
    """Return the names of a `ClassLabel`, or of the one that a list feature holds."""
    return get_class_names(feature.feature) if hasattr(feature, "feature") else getattr(feature, "names", [])


def decode_feature(value: Any, feature: Any) -> Any:
    """Replace each `ClassLabel` index in `value` with its name, or with None if it is negative."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {key: decode_feature(item, feature.get(key)) for key, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [decode_feature(item, feature.feature) for item in value]
    if isinstance(value, int) and hasattr(feature, "int2str"):
        return feature.int2str(value) if value >= 0 else None
    if isinstance(value, float) and getattr(feature, "dtype", None) == "float32":
        return np.float32(value)  # Arrow widens 0.1 to 0.10000000149011612
    return value
