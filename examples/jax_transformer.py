"""A decoder in plain JAX, with random weights: four layers of causal attention and a feed-forward network."""

import jax
import jax.numpy as jnp
import numpy as np

VOCABULARY, LENGTH, WIDTH, HEADS, LAYERS = 4096, 128, 256, 4, 4


def initialise(random):
    def normal(*shape, scale):
        return (scale * random.standard_normal(shape)).astype(np.float32)

    def dense(rows, columns):
        return {"kernel": normal(rows, columns, scale=rows**-0.5), "bias": normal(columns, scale=0.1)}

    def norm():
        return {"scale": 1 + normal(WIDTH, scale=0.1), "bias": normal(WIDTH, scale=0.1)}

    def layer():
        projections = {name: dense(WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
        return {
            **projections,
            "up": dense(WIDTH, 4 * WIDTH),
            "down": dense(4 * WIDTH, WIDTH),
            "norms": [norm(), norm()],
        }

    return {
        "tokens": normal(VOCABULARY, WIDTH, scale=1),
        "frequencies": np.geomspace(1, 1e-4, WIDTH // 2, dtype=np.float32),
        "layers": [layer() for _ in range(LAYERS)],
        "norm": norm(),
    }


def linear(weights, x):
    return x @ weights["kernel"] + weights["bias"]


def layer_norm(weights, x):
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt(variance + 1e-5) * weights["scale"] + weights["bias"]


def attention(weights, x):
    query, key, value = (
        linear(weights[name], x).reshape(*x.shape[:2], HEADS, -1) for name in ("query", "key", "value")
    )
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key) * query.shape[-1] ** -0.5
    scores = jnp.where(jnp.tril(jnp.ones(scores.shape[-2:], bool)), scores, -jnp.inf)
    mixed = jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), value)
    return linear(weights["out"], mixed.reshape(x.shape))


def positions(frequencies, length):
    angles = jnp.arange(length, dtype=jnp.float32)[:, None] * frequencies
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=1)


def transformer(weights, input_ids):
    x = jnp.take(weights["tokens"], input_ids, axis=0) + positions(weights["frequencies"], input_ids.shape[1])
    for number, layer in enumerate(weights["layers"]):
        with jax.named_scope(f"layer{number}"):
            x += attention(layer, layer_norm(layer["norms"][0], x))
            x += linear(layer["down"], jax.nn.gelu(linear(layer["up"], layer_norm(layer["norms"][1], x))))
    return jnp.einsum("bsd,vd->bsv", layer_norm(weights["norm"], x), weights["tokens"])


def build():
    random = np.random.default_rng(0)
    weights = initialise(random)
    example = random.integers(VOCABULARY, size=(1, LENGTH), dtype=np.int32)
    return jax.jit(lambda input_ids: transformer(weights, input_ids)), (example,)
