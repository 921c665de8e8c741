"""Google's accountant, which shares no code with Opacus."""

import dp_accounting


def independent_epsilon(history, delta=1e-5):
    accountant = dp_accounting.rdp.RdpAccountant()
    for steps in history:
        noise = dp_accounting.GaussianDpEvent(steps.noise)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(steps.rate, noise), steps.count)
    return accountant.get_epsilon(delta)
