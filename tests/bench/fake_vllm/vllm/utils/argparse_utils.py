from types import SimpleNamespace


def FlexibleArgumentParser(prog):
    return SimpleNamespace(parse_args=lambda: None)
