colld_layer(plan USES proto/collective)
colld_layer(plan/executor USES plan kernels/cpu)
colld_layer(plan/node USES plan/executor)
colld_layer(plan/gpu USES plan/executor kernels/direct)
