"""The operators run on a thread with as little stack as `conv2d` needs."""

from support import run_python


def test_every_operator_and_pass_runs_on_32_kib_of_stack():
    code = """
        import threading
        from concurrent.futures import ThreadPoolExecutor

        import torch

        import conv_cases, gather_cases

        def passes(call):
            if isinstance(call, conv_cases.Call):
                arguments, wanted = call.op_arguments, [True] * 5
            else:
                arguments, wanted = (*call.tensors, *call.op_options), [True] * 3
            return call.op(*arguments), *call.backward_op(call.grad_output, *arguments, wanted)

        torch.set_num_threads(1)  # So the deepest tasks fall to the calling thread.
        calls = []
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            calls += [gather_cases.make_call(name, dtype=dtype) for name in gather_cases.VARIANTS]
            for size in ((40,), (3, 3), (12, 13), (4, 5, 6)):
                for layer in ({}, *conv_cases.LAYER_KINDS.values()):
                    calls += [conv_cases.make_call(dtype=dtype, size=size, **layer)]
        expected = [passes(call) for call in calls]
        threading.stack_size(32 * 1024)
        with ThreadPoolExecutor(1) as pool:
            torch.testing.assert_close(list(pool.map(passes, calls)), expected)
            outputs = list(pool.map(lambda call: call.function(*call.leaves()), calls))
        torch.testing.assert_close(outputs, [results[0] for results in expected])
    """
    run_python(code)
