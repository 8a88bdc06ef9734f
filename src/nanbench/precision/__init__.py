"""Half precision: the policies, loss scaling, and CUDA's behaviour on a CPU. Imports only torch."""
