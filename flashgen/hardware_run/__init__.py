"""What `.ci/gpu` and `.ci/gpu-results` do: gather a checkout's evidence on one GPU, and put it into the checkout."""

__all__: list[str] = []
