"""A changed signature or a damaged file raises LoadError. Whatever loads also works."""

import json
import shutil
from functools import cache, reduce
from operator import getitem
from pathlib import Path

import dspy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from dspy_l2i import AdaInConfig, AdaInOptimizer, Budget, InstructionEngineer, InstructionRouter, Report, load, to_plain
from dspy_l2i.errors import LoadError, SetupError
from tests.compatibility import scenarios

FIXTURES = Path(scenarios.__file__).parent / "format_1"
BASE_MODEL = str(FIXTURES / scenarios.BASE_MODEL)
DELETE = object()
VALUES = (DELETE, None, True, -1, 0, 2, 10**6, 0.5, float("nan"), "", "AAAA", [], [None], {}, {"key": 1})
quick = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def list_locations(data, location=()):
    """Return the key paths in `data`, with only the first two items of each list."""
    keys = data if isinstance(data, dict) else range(min(len(data), 2)) if isinstance(data, list) else ()
    return [each for key in keys for each in [(*location, key), *list_locations(data[key], (*location, key))]]


def mutate_json(content, location, value):
    data = json.loads(content)
    parent = reduce(getitem, location[:-1], data)
    if value is DELETE:
        del parent[location[-1]]
    else:
        parent[location[-1]] = value
    return json.dumps(data).encode()


def generate_mutations(content, is_json=True):
    index = st.integers(0, len(content) - 1)
    truncated = index.map(lambda end: content[:end])
    corrupted = st.builds(lambda at, byte: content[:at] + bytes([byte]) + content[at + 1 :], index, st.integers(0, 255))
    if not is_json:
        return truncated | corrupted
    locations = st.sampled_from(list_locations(json.loads(content)))
    return st.builds(mutate_json, st.just(content), locations, st.sampled_from(VALUES)) | truncated | corrupted


def load_router(path):
    return load(scenarios.make_program(), path, embedder=scenarios.embed_texts)


def load_engineer(directory):
    return InstructionEngineer.load(directory, base=BASE_MODEL, device="cpu", dtype="float32")


@cache
def read_router(name, version):
    path = FIXTURES / f"{name}.json"
    return path.read_bytes() if version == 1 else json.dumps(load_router(path).dump_state()).encode()


@cache
def read_report(name, version):
    path = FIXTURES / f"report_{name}.json"
    return path.read_bytes() if version == 1 else json.dumps(Report.load_json(path).to_dict()).encode()


@pytest.mark.parametrize("has_names", [False, True])
@pytest.mark.parametrize("has_descriptions", [False, True])
@pytest.mark.parametrize("changed", ["a -> c", "a, b, d -> c", "a, d -> c", "b, a -> c", "a -> c, d", "a, b -> d"])
def test_changed_signature_is_rejected(has_names, has_descriptions, changed, tmp_path):
    signature = dspy.Signature("a, b -> c")
    for name in signature.fields if has_descriptions else ():
        signature = signature.with_updated_fields(name, desc=f"the value of {name}")
    (to_plain if has_names else dspy.Predict.deepcopy)(dspy.Predict(signature)).save(path := tmp_path / "program.json")
    assert load(dspy.Predict("a, b -> c"), path).signature.dump_state() == signature.dump_state()
    with pytest.raises(LoadError, match="other fields"):
        load(dspy.Predict(changed), path)


@pytest.mark.parametrize(
    ("saved_type", "accepted_type", "rejected_type"),
    [
        ("str", "str", "int"),
        ("list[str]", "List[str]", "list[int]"),
        ("Optional[int]", "Union[None, int]", "int"),
        ("Literal['a', 'b']", "Literal['c', 'b', 'a']", "Literal['a', 'c']"),
        ("list[Literal['a']]", "list[Literal['a', 'b']]", "list[str]"),
    ],
)
def test_changed_field_type_is_rejected(saved_type, accepted_type, rejected_type, tmp_path):
    to_plain(dspy.Predict(f"text -> answer: {saved_type}")).save(path := tmp_path / "program.json")
    load(dspy.Predict(f"text -> answer: {accepted_type}"), path)
    with pytest.raises(LoadError, match="field 'answer'"):
        load(dspy.Predict(f"text -> answer: {rejected_type}"), path)
    dspy.Predict(f"text -> answer: {saved_type}").save(path)  # DSPy saves no types
    load(dspy.Predict(f"text -> answer: {rejected_type}"), path)


@pytest.mark.parametrize(
    ("option", "value", "expected_error"),
    [("devise", "cpu", TypeError), ("device", "cpuu", SetupError), ("dtype", "flaot32", SetupError)],
)
def test_invalid_option_is_not_reported_as_damage(option, value, expected_error):
    with pytest.raises(expected_error, match=option) as caught:
        InstructionEngineer.load(FIXTURES / "engineer_lora", base=BASE_MODEL, **{option: value})
    assert "damaged" not in str(caught.value)


def test_input_that_became_an_output_is_rejected(tmp_path):
    to_plain(dspy.Predict("a, b -> c")).save(tmp_path / "program.json")
    with pytest.raises(LoadError, match=r"b \(input\).*b \(output\)"):
        load(dspy.Predict("a -> b, c"), tmp_path / "program.json")


@pytest.mark.parametrize("by_kind", [False, True])
@pytest.mark.parametrize("mode", ["auto", "routed", "voted"])
def test_undamaged_results_of_a_compile_load(by_kind, mode, tmp_path):
    config = AdaInConfig(mode=mode, by_kind=by_kind)
    optimizer = AdaInOptimizer(embedder=scenarios.embed_texts, config=config, budget=Budget(calls=300), num_threads=1)
    with dspy.context(lm=scenarios.make_lm()):
        compiled = optimizer.compile(scenarios.make_program(), trainset=scenarios.make_examples())
    compiled.l2i_report.save_json(path := tmp_path / "saved.json")
    assert Report.load_json(path) == compiled.l2i_report
    state = compiled.dump_state()
    if not by_kind and "l2i_router" in state:  # format 1 omits the kinds of a single search
        del state["l2i_router"]["kinds"]
        state["l2i_router"]["format"] = 1
    path.write_text(json.dumps(state))
    assert scenarios.record_calls(load_router(path)) == scenarios.record_calls(compiled)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("location", "value"),
    [
        (("l2i_router",), DELETE),
        (("l2i_router", "kinds"), DELETE),
        (("l2i_router", "kinds"), "AAAA"),
        (("l2i_router", "instructions"), [None, None]),
        (("l2i_router", "format"), 5),
        (("l2i_router", "top_k"), 0),
        (("l2i_router", "shots"), -1),
        (("l2i_router", "early_stop"), "no"),
        (("l2i_router", "vectors"), ""),
        (("l2i_router", "lm"), DELETE),
        (("signature", "instructions"), None),
        (("demos",), [1]),
    ],
)
def test_damaged_router_error_names_the_key(version, location, value, tmp_path):
    (path := tmp_path / "router.json").write_bytes(mutate_json(read_router("routed", version), location, value))
    with pytest.raises(LoadError, match=rf"router\.json.*{location[-1]}"):
        load_router(path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", scenarios.ROUTER_CONFIGS)
@quick
@given(data=st.data())
def test_mutated_router_works_or_raises_load_error(name, version, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_bytes(data.draw(generate_mutations(read_router(name, version))))
    try:
        router = load_router(path)
    except LoadError:
        return
    assert isinstance(router, InstructionRouter)
    scenarios.record_calls(router)
    router.save(path)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("location", "value"),
    [
        (("candidates",), DELETE),
        (("improved",), "yes"),
        (("held_out_examples",), -1),
        (("score",), float("inf")),
        (("spend",), {}),
        (("format",), 5),
        (("predictors", 0, "routing", "routes"), [99]),
    ],
)
def test_damaged_report_error_names_the_key(version, location, value, tmp_path):
    (path := tmp_path / "report.json").write_bytes(mutate_json(read_report("adain", version), location, value))
    with pytest.raises(LoadError, match=rf"as a report.*{location[-1]}"):
        Report.load_json(path)


@pytest.mark.parametrize("name", ["adain", "aio"])
@settings(quick, max_examples=25)
@given(data=st.data())
def test_mutated_report_renders_or_raises_load_error(name, tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated.json"
    path.write_bytes(data.draw(generate_mutations(read_report(name, data.draw(st.sampled_from([1, 2]))))))
    try:
        report = Report.load_json(path)
    except LoadError:
        return
    assert str(report)
    report.save_html(path.with_suffix(".html"))


@pytest.fixture(
    scope="module", params=[(tuning, version) for tuning in scenarios.TUNINGS for version in (1, 2)], ids=str
)
def engineer_directory(request, tmp_path_factory):
    tuning, version = request.param
    if version == 1:
        return FIXTURES / f"engineer_{tuning}"
    load_engineer(FIXTURES / f"engineer_{tuning}").save(directory := tmp_path_factory.mktemp("engineer"))
    return directory


@pytest.mark.parametrize("damage", ["truncated", "deleted", "missing_tensor", "wrong_shape"])
def test_damaged_weights_raise_load_error(engineer_directory, damage, tmp_path):
    load_engineer(directory := shutil.copytree(engineer_directory, tmp_path / "engineer"))
    (file,) = directory.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name, content = max(tensors), file.read_bytes()
    file.unlink()
    if damage == "truncated":
        file.write_bytes(content[:-10])
    elif damage != "deleted":
        first_row = tensors.pop(name)[:1]
        save_file(tensors | ({name: first_row} if damage == "wrong_shape" else {}), file)
    with pytest.raises(LoadError, match="damaged"):
        load_engineer(directory)


@settings(quick, max_examples=15)
@given(data=st.data())
def test_mutated_engineer_works_or_raises_load_error(engineer_directory, tmp_path_factory, data):
    directory = shutil.copytree(engineer_directory, tmp_path_factory.mktemp("mutated") / "engineer")
    file = directory / data.draw(st.sampled_from(sorted(file.name for file in directory.iterdir())))
    file.write_bytes(data.draw(generate_mutations(file.read_bytes(), is_json=file.name == "engineer.json")))
    try:
        engineer = load_engineer(directory)
    except LoadError:
        return
    engineer.propose(scenarios.make_examples())
