"""The particle-mesh run's matter power, uncorrected, against its own linear field and against an N-body table."""

import argparse

import numpy as np

from lensloop.simulators.cosmology.matter_power import compute_matter_power, make_cosmology
from lensloop.simulators.models.nbody.cola import Expansion, evolve_particles
from lensloop.simulators.models.nbody.initial import compute_displacements, sample_linear_field
from lensloop.simulators.models.nbody.mesh import Mesh

WMAP9 = {"omega_m": 0.2793, "sigma_8": 0.8211, "h": 0.7, "n_s": 0.972, "omega_b": 0.0463}
EDGES = [0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.25, 1.5]
REDSHIFTS = (1.0, 0.5, 0.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="columns z, k in h/Mpc and P in (Mpc/h)³, at the WMAP9 cosmology")
    parser.add_argument("--box", type=float, default=256)
    parser.add_argument("--particles", type=int, default=128)
    parser.add_argument("--mesh", type=int, default=256)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seeds", type=int, default=4, help="runs, in pairs of opposite initial density")
    args = parser.parse_args()
    table, (linear, halofit) = np.loadtxt(args.table), compute_matter_power(make_cosmology(WMAP9), "halofit")
    mesh, expansion = Mesh(args.mesh), Expansion(WMAP9["omega_m"])
    k = 2 * np.pi / args.box * np.maximum(mesh.wavenumbers, 1)
    large_scale_ratios, bands = np.zeros((3, args.seeds)), np.zeros((3, args.seeds, len(EDGES) - 1))
    for seed in range(args.seeds):
        field = sample_linear_field(
            args.particles, args.box, lambda k: linear(k, 1.0), np.random.default_rng(seed // 2)
        )
        field.modes *= (-1) ** seed
        initial = field.measure_power(cic_order=0)[0][: np.count_nonzero(k < 0.05)].sum() * args.box**3
        times = [1 / (1 + z) for z in REDSHIFTS]
        for row, positions in enumerate(
            evolve_particles(compute_displacements(field), mesh, expansion, args.steps, times)
        ):
            mesh.deposit_particles(positions)
            mesh.transform_forward()
            sums, counts = mesh.measure_power()
            sums *= args.box**3
            large_scale_ratios[row, seed] = sums[k < 0.05].sum() / (
                initial * expansion.compute_growth(times[row])[0] ** 2
            )
            rows = table[table[:, 0] == REDSHIFTS[row]]
            expected = counts * np.interp(k, rows[:, 1], rows[:, 2])
            bands[row, seed] = np.histogram(k, EDGES, weights=sums)[0] / np.histogram(k, EDGES, weights=expected)[0]
    np.set_printoptions(precision=3, linewidth=120)
    print("band edges in h/Mpc:", EDGES)
    for z, ratios, band in zip(REDSHIFTS, large_scale_ratios, bands, strict=True):
        print(f"z = {z}: k < 0.05, over the linear field, each run: {ratios}, mean {ratios.mean():.3f}")
        large_scale_counts = np.where(k < 0.05, counts, 0)
        halofit_power, linear_power = (large_scale_counts @ power(k, 1 / (1 + z)) for power in (halofit, linear))
        print(f"  halofit's own ratio there: {halofit_power / linear_power:.3f}")
        print(f"  over the table: {band.mean(axis=0)}\n  scatter of one seed: {band.std(axis=0, ddof=1)}")


if __name__ == "__main__":
    main()
