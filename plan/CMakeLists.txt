colld_layer(plan USES proto kernels/launch)
colld_layer(plan/node USES plan)
