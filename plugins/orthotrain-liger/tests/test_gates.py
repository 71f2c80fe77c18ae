from orthotrain.testing import gate_tests

test_gates = gate_tests(dict.fromkeys(["rmsnorm", "swiglu", "rope", "loss"], "liger"))
