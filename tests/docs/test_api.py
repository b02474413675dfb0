from . import api


def test_the_reference_is_current():
    assert api.PAGE.read_text("utf-8") == api.render(), "run: python -m tests.docs.api"


def test_each_public_name_is_in_one_area():
    listed = " ".join(api.AREAS.values()).split()
    assert sorted(listed) == sorted(n for n, thing in api.PUBLIC.items() if thing not in api.ERRORS)


def faults(thing, shared=None):
    """The arguments that are not described, are listed twice, or do not exist."""
    doc, parameters = api.Docstring(thing), api.parameters(thing)
    if parameters is None or doc.is_twin:
        return []
    listed = doc.listed()
    borrowed = [key for keys in api.borrowed(thing).values() for key in keys]
    return [
        *(
            key
            for key in parameters
            if key not in listed + borrowed
            and not doc.mentions(key)
            and not (shared and shared.mentions(key))
        ),
        *(key for key in listed if listed.count(key) > 1),
        *(key for names, _ in doc.items("Args:") for key in names if key not in parameters),
    ]


def test_each_argument_is_described():
    found = {}
    for name in " ".join(api.AREAS.values()).split():
        found[name] = faults(thing := api.PUBLIC[name])
        if isinstance(thing, type):
            shared = api.Docstring(thing) if name == "tensor_server" else None
            for key, member in api.members(thing).items():
                if callable(member):
                    found[f"{name}.{key}"] = faults(member, shared)
    assert not {name: keys for name, keys in found.items() if keys}
