"""The strengths and ridges that the theory chooses where the configuration says ``tuned``."""

from torch_noiseinj.config.points import Point
from torch_noiseinj.run.theory_at import columns_of, tuned_at
from torch_noiseinj.teacher import Teacher


def tuned(points: list[Point], teacher: Teacher) -> list[Point]:
    """Fill in points that share their setup, their activation and what is tuned, for their own finite size."""
    best = tuned_at(points[0], teacher, columns_of(points))
    return [_with(point, best.level[i], best.ridge[i], str(best.note[i])) for i, point in enumerate(points)]


def _with(point: Point, level: float, ridge: float, note: str) -> Point:
    """Four digits cost nothing at an optimum, and can be typed into another command."""
    update = {"level": float(f"{level:.4g}")} if point.level_tuned else {}
    update |= {"ridge": float(f"{ridge:.4g}")} if point.ridge_tuned else {}
    return point.model_copy(update={**update, "note": note})
