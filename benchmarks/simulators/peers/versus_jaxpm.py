"""A subprocess of `speed.py`: 128³ particles in 256 Mpc/h, from white noise through 2LPT and ten steps to z = 0."""

import json
import sys
from pathlib import Path

import numpy as np
from timing import report_timing

PARTICLES, BOX, STEPS, OMEGA_M = 128, 256.0, 10, 0.3


def compute_linear_power(k):
    """A rough linear spectrum with σ8 near 0.8, which NumPy and JAX can both evaluate."""
    return 4.6e6 * k / (1 + (k / 0.031) ** 1.25) ** 2.9


def time_lensloop(directory, side):
    from lensloop.simulators.models.nbody.cola import Expansion, evolve_particles
    from lensloop.simulators.models.nbody.initial import compute_displacements, sample_linear_field
    from lensloop.simulators.models.nbody.mesh import Mesh

    def run_simulation(particles=PARTICLES, side=side):
        lpt_displacements = compute_displacements(
            sample_linear_field(particles, BOX, compute_linear_power, np.random.Generator(np.random.SFC64(0)))
        )
        return next(evolve_particles(lpt_displacements, Mesh(side), Expansion(OMEGA_M), STEPS, [1.0]))

    run_simulation(16, 16)
    report_timing(lambda: np.save(directory / "positions.npy", run_simulation()), repeat_count=2)


def time_peer(directory, side):
    import jax
    import jax.numpy as jnp
    import jax_cosmo
    from jaxpm import kernels, painting, pm
    from jaxpm.distributed import fft3d, ifft3d

    def compute_forces(x):
        if side == PARTICLES:
            return pm.pm_forces(x, mesh_shape=(side,) * 3)
        # pm_forces needs one particle for each cell, so these are its own steps, on a finer mesh.
        modes = fft3d(painting._cic_paint_impl(jnp.zeros((side,) * 3), x)) * (side / PARTICLES) ** 3
        k = kernels.fftk(modes)
        potential = modes * kernels.invlaplace_kernel(k)
        fields = (ifft3d(-kernels.gradient_kernel(k, axis) * potential) for axis in range(3))
        return jnp.stack([painting._cic_read_impl(field, x) for field in fields], axis=-1)

    def run_simulation(key):
        cosmology, shape = jax_cosmo.Planck15(Omega_c=OMEGA_M - 0.0486), (PARTICLES,) * 3
        grid = jnp.stack(jnp.meshgrid(*[jnp.arange(PARTICLES, dtype=float)] * 3, indexing="ij"), axis=-1)
        shift, momenta, _ = pm.lpt(
            cosmology, pm.linear_field(shape, (BOX,) * 3, compute_linear_power, key), grid, 0.1, order=2
        )
        width, scale = 0.9 / STEPS, side / PARTICLES

        def advance_particles(state, a):
            x, p = state
            rate = jnp.sqrt(jax_cosmo.background.Esqr(cosmology, a + jnp.array([0, width / 2])))
            p += 1.5 * OMEGA_M * compute_forces(x) * jnp.where(a > 0.1, width, width / 2) / (a**2 * rate[0])
            return (x + p * width / ((a + width / 2) ** 3 * rate[1]), p), None

        return jax.lax.scan(
            advance_particles, ((grid + shift) * scale, momenta * scale), 0.1 + width * jnp.arange(STEPS)
        )[0][0]

    compiled = jax.jit(run_simulation).lower(jax.random.key(0)).compile()
    report_timing(lambda: compiled(jax.random.key(0)).block_until_ready())
    positions = np.load(directory / "positions.npy").T.reshape(*(PARTICLES,) * 3, 3) * side
    np.save(directory / "forces.npy", np.asarray(jax.jit(compute_forces)(positions)).reshape(-1, 3).T / side)


def check_agreement(directory, side):
    from lensloop.simulators.models.nbody.mesh import Mesh

    positions, peer_forces, mesh = np.load(directory / "positions.npy"), np.load(directory / "forces.npy"), Mesh(side)
    mesh.deposit_particles(positions)
    mesh.solve_poisson()
    mesh.kick_particles(positions, lensloop_forces := np.zeros_like(positions), 1)
    error = np.std(lensloop_forces - peer_forces) / peer_forces.std()
    print(json.dumps({"forces at z = 0: rms difference over rms": f"{error:.1e}"}))


if __name__ == "__main__":
    {"lensloop": time_lensloop, "peer": time_peer, "check": check_agreement}[sys.argv[1]](
        Path(sys.argv[2]), int(sys.argv[3])
    )
