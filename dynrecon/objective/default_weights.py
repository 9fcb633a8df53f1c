"""The default weights of every method, at a `Problem.regularisation_scale` of 1."""

from dynrecon.objective.terms import Objective

DEFAULT_WEIGHTS = {
    "field": Objective(alpha=1e-4, beta=5e-7, gamma=2e-3, coherence=3e-5, smoothness=1.2e-6),
    # One template is fitted to all the views, so it needs less regularisation than a field.
    "transport": Objective(alpha=5e-5, beta=2e-6, gamma=2e-3, coherence=3e-5),
    "static_transport": Objective(alpha=1e-4, gamma=4e-4),
    # For arrays, alpha is reduced further at high resolutions.
    "grid": Objective(alpha=2.2e-4, beta=1e-5, gamma=2e-3, edge_beta=2e-5, inertia=2e-5),
    "published_grid": Objective(alpha=3e-4, beta=1e-5, gamma=4e-4),
    "static_grid": Objective(alpha=3e-4, gamma=4e-4),
    "single_turn_grid": Objective(alpha=1.5e-4, gamma=1.6e-3),
}
