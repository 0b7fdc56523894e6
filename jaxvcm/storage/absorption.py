"""Conversion of absorbed effects to and from JSON and arrays, with literal keys as in `schema`."""

from jaxvcm.design.spec import Absorption, EffectMap
from jaxvcm.storage.container import Arrays, Json


def encode_absorption(absorption: Absorption | None) -> Json | None:
    if absorption is None:
        return None
    return {
        "sources": absorption.sources,
        "singleton_count": absorption.singleton_count,
        "zero_count": absorption.zero_count,
        "removed_terms": absorption.removed_terms,
        "removed_automatic_terms": absorption.removed_automatic_terms,
    }


def decode_absorption(encoded: Json | None) -> Absorption | None:
    if encoded is None:
        return None
    return Absorption(
        sources=tuple(encoded["sources"]),
        singleton_count=encoded["singleton_count"],
        zero_count=encoded["zero_count"],
        removed_terms=tuple(encoded["removed_terms"]),
        removed_automatic_terms=tuple(encoded["removed_automatic_terms"]),
    )


def encode_effects(effects: EffectMap | None) -> tuple[Json | None, Arrays]:
    if effects is None:
        return None, {}
    arrays = {
        "effect_intercepts": effects.intercepts,
        "effect_slopes": effects.slopes,
        "effect_level_weights": effects.level_weights,
        "effect_null_vector": effects.null_vector,
    }
    return {"sources": effects.sources, "rank": int(effects.rank)}, arrays


def decode_effects(encoded: Json | None, arrays: Arrays) -> EffectMap | None:
    if encoded is None:
        return None
    return EffectMap(
        sources=tuple(encoded["sources"]),
        intercepts=arrays["effect_intercepts"],
        slopes=arrays["effect_slopes"],
        level_weights=arrays["effect_level_weights"],
        null_vector=arrays["effect_null_vector"],
        rank=encoded["rank"],
    )
