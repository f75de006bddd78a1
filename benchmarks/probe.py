import cProfile, gc, logging, pstats, statistics, sys, time
import torch, torch._dynamo
import ferrule
from benchmarks import fusion_cases as fc
from tests.launch.helpers import python_calls

D = "cuda" if torch.cuda.is_available() else "cpu"
sync = torch.cuda.synchronize if D == "cuda" else int
logging.basicConfig(); logging.getLogger("ferrule").setLevel(10)
gc.callbacks.append(lambda p, i: i["generation"] == 2 and print("gc2", p, time.perf_counter()))

def made(f, rows):
    i = fc.inputs_of(f, rows if D == "cuda" else rows // 100 + 2, 4096 if D == "cuda" else 64, torch.bfloat16, D)
    return i, fc.gradients_for(fc.outputs_of(f, i))

def profiled(name, g, i, gr, n):
    sync(); p = cProfile.Profile(); a = time.perf_counter()
    with torch.autograd.set_multithreading_enabled(False):
        p.runcall(fc.values_and_gradients, g, i, gr)
    sync(); print(name, time.perf_counter() - a)
    s = pstats.Stats(p).strip_dirs(); s.sort_stats("tottime").print_stats(n)

def med(f):
    if D == "cuda":
        from benchmarks import host
        host.BURSTS, host.CALLS = 5, 100
        return round(host.call_medians({"x": f})["x"])
    r = []
    for _ in range(5):
        sync(); a = time.perf_counter()
        for _ in range(100): f()
        r.append((time.perf_counter() - a) * 1e4)
    return round(statistics.median(r))

f = fc.residual_and_norm; g = ferrule.fuse(f); data = [made(f, r) for r in (4096, 4072, 4048, 4001)]
if sys.argv[1:]:
    profiled("first", g, *data[0], 25); sys.exit()
fc.values_and_gradients(g, *data[0])
profiled("second shape", g, *data[1], 10)
for each in data[2:]:
    sync(); a = time.perf_counter(); fc.values_and_gradients(g, *each); sync(); print("shape", time.perf_counter() - a)
for f in (fc.gate, fc.residual_and_norm):
    i, gr = made(f, 8)
    for name, g in (("eager", f), ("ferrule", ferrule.fuse(f))):
        step = lambda: fc.values_and_gradients(g, i, gr)
        for _ in range(4): step()
        y = g(*i)
        found = dict(fwd=med(lambda: g(*i)), bwd=med(lambda: torch.autograd.grad(y, i, gr, retain_graph=True)), both=med(step))
        with torch.autograd.set_multithreading_enabled(False):
            found["one thread"] = med(step)
            with python_calls() as calls: step()
        print(f.__name__, name, found, [c.co_name for c in calls if "ferrule/" in c.co_filename or "triton" in c.co_filename], flush=True)
