"""`python -m drm.demo`: one location-scale mixed model of the Palmer penguins, by maximum likelihood and by NUTS."""

import drm
from drm.datasets import penguins
from drm.results.compare import compare_fits


def main() -> None:
    formula = drm.bf("body_mass_g ~ species + sex + (1 | island:year)", "sigma ~ species + sex")
    model = drm.Model(formula, penguins())
    print(model, end="\n\n", flush=True)
    ml = model.fit("ml")
    print(ml.summary(), end="\n\n", flush=True)
    nuts = model.fit("nuts", seed=1)
    print(compare_fits(ml=ml, nuts=nuts), end="\n\n")
    checks = nuts.estimates.diagnostics  # type: ignore[attr-defined]
    print(
        f"NUTS: R-hat at most {checks['r_hat']:.3f}, at least {checks['ess_bulk']:.0f} effective draws, "
        f"{checks['divergences']} divergences."
    )


if __name__ == "__main__":
    main()
