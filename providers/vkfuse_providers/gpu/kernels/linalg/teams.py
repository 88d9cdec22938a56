"""Small matrices, each of which a team of threads takes through a whole algorithm in one dispatch."""

from typing import NamedTuple

from vkfuse_providers.gpu.codegen.geometry import least, power_of_two
from vkfuse_providers.gpu.device.features import THREADS
from vkfuse_providers.gpu.kernels.linalg.workspace import Kernel, View, Workspace

# A workgroup's threads, and the most that its matrices take of shared memory. Small teams wait less for each other.
_WORKGROUPS = ((64, 10 << 10), (256, 18 << 10), (256, 31 << 10), (256, 48 << 10))
_SPARE_NBYTES = 64
# Where a team works in device memory, so many neighbours take neighbouring rows.
_MIN_LANES_DOWN = 8
# Nearly all matrices need fewer than ten. Graded ones need more.
_MAX_SWEEPS = 60
# Of the loops of one thread in one dispatch. lavapipe ends them at 65,535.
_MAX_ITERATIONS = 30_000


class Teams(NamedTuple):
    """As teams.glsl describes. `cells` is 0 if the elements from `origin` up to `end` do not fit in shared memory."""

    origin: int
    end: int
    cells: int
    size: int
    threads: int = THREADS

    @classmethod
    def holding(cls, space: Workspace, first: View, last: View, *, sums: bool = False) -> "Teams":
        """For the matrices that were added from `first` to `last`. With `sums`, the kernel uses team_sums.glsl."""
        held, limit = last.end - first.at | 1, space.program.limits.shared_nbytes
        for threads, nbytes in _WORKGROUPS:
            shares = sums * threads // (32 if space.shuffles else 1)
            taken = _SPARE_NBYTES + shares * 4 * space.itemsize // (1 + space.is_complex)
            if held <= (cells := min(nbytes, limit - taken) // space.itemsize):
                return cls(first.at, last.end, cells, power_of_two(-(-threads // (cells // held))), threads)
        return cls(first.at, last.end, 0, THREADS)

    @property
    def are_smallest(self) -> bool:
        return self.threads == _WORKGROUPS[0][0]

    def lanes_down(self, across: int) -> int:
        """If there is work for `across` runs of lanes."""
        return max(self.size // power_of_two(across), 1 if self.cells else _MIN_LANES_DOWN)

    def launch(
        self, space: Workspace, name: str, libraries: tuple[str, ...], down: int, terms: int, **parameters: int | View
    ) -> None:
        held = self.end - self.origin
        space.launch(
            Kernel(name, ("teams", *libraries), (self.cells,), self.threads),
            -(-space.count // (self.threads // self.size)),
            space.work_of(2 * held, 16 * terms),
            count=space.count,
            origin=self.origin,
            held=held,
            team_bits=self.size.bit_length() - 1,
            down_bits=down.bit_length() - 1,
            **parameters,
        )


def eliminating(space: Workspace, first: View, last: View) -> Teams | None:
    """The teams for LU, Cholesky or a substitution, unless the blocked kernels would be quicker."""
    teams = Teams.holding(space, first, last)
    return teams if teams.are_smallest else None


def _lanes_for_rows(teams: Teams, rows: int) -> int:
    return least(teams.size, power_of_two(-(-rows // 2)))


def lu(space: Workspace, teams: Teams, a: View, pivots: View, t: View, b: View) -> None:
    """A step of LU in `a` for each of `pivots`, and then b = inverse(lower triangle of t) @ b. Either may be empty."""
    terms = a.rows * (a.columns * pivots.rows + a.rows * b.columns) // 2
    sizes = {"rows": a.rows, "columns": a.columns, "steps": pivots.rows, "solved": b.columns}
    teams.launch(space, "small_lu", (), _lanes_for_rows(teams, a.rows), terms, a=a, pivots=pivots, t=t, b=b, **sizes)


def cholesky(space: Workspace, teams: Teams, a: View) -> None:
    teams.launch(space, "small_cholesky", (), _lanes_for_rows(teams, a.rows), a.rows**3 // 3, a=a, rows=a.rows)


def qr(space: Workspace, teams: Teams, a: View, q: View, taus: View, *, takes_signs: bool = False) -> None:
    down, terms = teams.lanes_down(max(a.columns, q.columns)), 2 * a.rows * (a.columns + q.columns) * taus.rows
    sizes = {"rows": a.rows, "columns": a.columns, "q_columns": q.columns, "takes_signs": int(takes_signs)}
    teams.launch(space, "small_qr", ("team_sums", "reflections"), down, terms, a=a, q=q, taus=taus, **sizes)


def determinant(space: Workspace, a: View, pivots: View, results: View) -> None:
    teams = Teams(0, 0, 0, least(power_of_two(-(-a.rows // 16)), THREADS))
    teams.launch(space, "determinant", (), 1, 8 * a.rows, a=a, pivots=pivots, results=results, rows=a.rows)


def jacobi(space: Workspace, teams: Teams, name: str, a: View, v: View, notes: View, **results: View) -> None:
    """`name` is a kernel that builds on jacobi.glsl."""
    pairs = -(-a.columns // 2)
    down = teams.lanes_down(pairs)
    # Each loop also counts the test that ends it.
    each_round = -(-pairs * down // teams.size) * (2 * -(-a.rows // down) + -(-v.rows // down) + down + 6) + 4
    sweeps = max(1, least(_MAX_ITERATIONS // (2 * pairs * each_round), _MAX_SWEEPS))
    count = -(-_MAX_SWEEPS // sweeps)
    for number in range(count):
        terms = 2 * (a.rows + v.rows) * a.columns**2 * min(sweeps, 8) // (1 + number)
        ends = {"is_first": int(number == 0), "is_last": int(number == count - 1)}
        sizes = {"rows": a.rows, "columns": a.columns, "v_rows": v.rows, "sweeps": sweeps, **ends}
        teams.launch(space, name, ("team_sums", "jacobi"), down, terms, a=a, v=v, notes=notes, **results, **sizes)
