from orthotrain.testing import gate_tests

test_gates = gate_tests({"rmsnorm": "frozen"})
