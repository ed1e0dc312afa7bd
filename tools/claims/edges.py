"""CoCurve with its edges, and with the diagonal alone."""

from claims.runs import Bench, Values
from dsprune.models.folder import open_architecture

SPARSITIES = 20, 30, 40, 50
CURVATURE_TOKENS = 2**15  # an eighth of the paper's


def measure(bench: Bench, seeds: int, route: str) -> dict[str, list[dict[int, float]]]:
    """For each way, the test KL of every seed by sparsity."""
    # The paper protects two layers at each end, which a shallow teacher does not have to spare.
    protected = min(2, len(open_architecture(bench.common["model"]).layers) // 8)
    published = {"published.route": route, "published.protected_layers": protected}
    published["cocurve.curvature_tokens"] = bench.common.get("cocurve.curvature_tokens", CURVATURE_TOKENS)
    ways: dict[str, Values] = {
        "Default protocol, edges": {},
        "Default protocol, diagonal": {"cocurve.edges": False},
        "Published protocol, edges": published,
        "Published protocol, diagonal": published | {"published.interaction": 0},
    }
    goal = {"sparsity": SPARSITIES[-1] / 100, "milestones": [each / 100 for each in SPARSITIES[:-1]]}
    runs = iter(bench.run([goal | way | {"seed": seed} for way in ways.values() for seed in range(seeds)]))
    return {name: [_by_sparsity(next(runs)) for _ in range(seeds)] for name in ways}


def _by_sparsity(run: Values) -> dict[int, float]:
    return {each: run[f"test_kl_{each}"] for each in SPARSITIES[:-1]} | {SPARSITIES[-1]: run["test_kl"]}
