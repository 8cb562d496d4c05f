"""A trained policy in use: acting, evaluation, export and videos."""
