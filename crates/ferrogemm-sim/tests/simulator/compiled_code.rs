//! What NVRTC makes of ordinary C++, against the same computation in Rust.

use ferrogemm::internals::{BuildOptions, KernelSpec, compile, entry_point};
use ferrogemm_sim::FaultKind;

use crate::harness::{Case, ptx};

#[derive(Clone, PartialEq, Eq, Hash)]
struct Body(&'static str);

impl KernelSpec for Body {
    fn name(&self) -> String {
        "test".into()
    }

    fn source(&self) -> String {
        let parameters = "struct Parameters { char map[128]; unsigned* data; };";
        format!("{parameters}\n{}\n{}", self.0, entry_point("test", 64, 1, "body"))
    }
}

fn cuda(source: &'static str) -> Case {
    let options = BuildOptions { ptx_only: true, ..BuildOptions::default() };
    Case { artifact: compile(&Body(source), (9, 0), options).unwrap(), ..ptx("").threads(64) }
}

#[test]
fn divergent_loops_switches_tables_and_local_arrays() {
    let case = cuda(
        "__constant__ short weights[5] = {3, -1, 4, -1, 5};
         __device__ void body(const Parameters& p) {
             __shared__ unsigned neighbours[64];
             unsigned x = p.data[threadIdx.x], history[16] = {};
             for (unsigned step = 0; step < threadIdx.x; ++step) {
                 switch (x % 7) {
                     case 0: x = x / 7 + step; break;
                     case 1: x = x << 5 | x >> 27; break;
                     case 2: x = (unsigned long long)x * x % 1000003; break;
                     case 3: x += weights[step % 5]; break;
                     case 4: x = __popc(x) + 100 * __clz(x) + (signed char)x; break;
                     case 5: x = int(x) / -3; break;
                     default: x ^= unsigned(float(x % 1000) * 0.75f) + 1;
                 }
                 history[x % 16] += x;
             }
             neighbours[63 - threadIdx.x] = x + history[x / 16 % 16];
             __syncthreads();
             p.data[threadIdx.x] = neighbours[threadIdx.x];
         }",
    );
    let start = |thread: u32| thread.wrapping_mul(0x9e37_79b9);
    let expected = (0..64).rev().map(|thread| {
        let (mut x, mut history) = (start(thread), [0u32; 16]);
        for step in 0..thread {
            x = match x % 7 {
                0 => x / 7 + step,
                1 => x.rotate_left(5),
                2 => (u64::from(x).pow(2) % 1_000_003) as u32,
                3 => x.wrapping_add_signed([3, -1, 4, -1, 5][step as usize % 5]),
                4 => {
                    (x.count_ones() + 100 * x.leading_zeros()).wrapping_add_signed((x as i8).into())
                }
                5 => (x as i32 / -3) as u32,
                _ => x ^ (((x % 1000) as f32 * 0.75) as u32 + 1),
            };
            history[x as usize % 16] = history[x as usize % 16].wrapping_add(x);
        }
        x.wrapping_add(history[x as usize / 16 % 16])
    });
    assert_eq!(case.data((0..64).map(start)).result(), expected.collect::<Vec<_>>());
}

#[test]
fn the_maths_library_stays_within_its_documented_error() {
    let case = cuda(
        "__device__ void body(const Parameters& p) {
             float x = __uint_as_float(p.data[threadIdx.x]);
             p.data[threadIdx.x] = __float_as_uint(x / (1.0f + expf(-x)) + log2f(x) + tanhf(x) + sqrtf(x) + ceilf(x));
         }",
    );
    let inputs = (1..=64).map(|step| step as f32 * 0.37);
    let found = case.data(inputs.clone().map(f32::to_bits)).result();
    for (x, found) in inputs.map(f64::from).zip(found) {
        let expected = x / (1.0 + (-x).exp()) + x.log2() + x.tanh() + x.sqrt() + x.ceil();
        assert!((f64::from(f32::from_bits(found)) / expected - 1.0).abs() < 1e-6, "at {x}");
    }
}

#[test]
fn a_fault_names_the_source_line_and_its_callers() {
    let case = cuda(
        "__device__ void put(unsigned* at) {
             *at = 1;
         }
         __device__ void body(const Parameters& p) {
             put(p.data + threadIdx.x);
         }",
    );
    case.assert_fault(FaultKind::OutOfBounds, "at test.cu:3, from test.cu:6, from test.cu:");
    case.assert_fault(FaultKind::OutOfBounds, "in warp 1 of block [0, 0, 0]\n  in kernel test");
}
