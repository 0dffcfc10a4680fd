"""The inner loops of the stages, implemented once per device type. `base.Kernels` is their interface."""
