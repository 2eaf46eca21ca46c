//! Threads, streams, graphs and the cost of a warm call.

use std::alloc::{self, GlobalAlloc, System};
use std::cell::Cell;
use std::sync::{Arc, Barrier};
use std::thread;

use ferrogemm::DType::{BF16, E4M3, F16, F32};
use ferrogemm::internals::Recorder;
use ferrogemm::{
    Device, DeviceSpec, Error, Gemm, RawStream, Result, ScratchAllocator, Tensor, TensorMut,
};
use ferrogemm_suite::{Addend, Case, Data, Format, Kind, Layout, Placed, Target, Test, tests};

use crate::FLOATS;
use crate::faults::copy;
use crate::moe_model::{BLOCK_FP8, Model};

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => first_call_from_a_new_thread, eight_threads_on_eight_streams;
        &[Kind::Cpu] => warm_planning_allocates_nothing, a_warm_layer_allocates_nothing;
        // The simulator allocates as it runs.
        &[Kind::Gpu] => a_warm_call_allocates_nothing;
    ];
    let captures = tests![&[Kind::Gpu] => a_cold_graph_replays_on_new_inputs];
    tests.extend(captures.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

fn first_call_from_a_new_thread(target: &Target) {
    let inputs = Case::new(E4M3, [40, 136, 256]).generate();
    let placed = inputs.place(&target.stream);
    let mut out = placed.new_output();
    thread::scope(|scope| {
        scope.spawn(|| placed.gemm().run(&placed.stream, out.tensor_mut()).unwrap());
    });
    inputs.expected().check(&out.read(), Data::Exact);
}

/// Every call repacks its operands, so scratch memory that two streams shared would show.
fn eight_threads_on_eight_streams(target: &Target) {
    let (calls, start) = (if target.kind == Kind::Gpu { 50 } else { 2 }, &Barrier::new(8));
    thread::scope(|scope| {
        for seed in 0..8 {
            let case = Case { seed, addend: Addend::Output, ..Case::new(E4M3, [70, 136, 263]) };
            let mut inputs = Case { output: F32, ..case }.generate();
            let placed = inputs.place(&target.new_stream());
            let mut out = placed.new_output();
            inputs.case.alpha = calls as f32;
            scope.spawn(move || {
                start.wait();
                for _ in 0..calls {
                    placed.gemm().run(&placed.stream, out.tensor_mut()).unwrap();
                }
                inputs.expected().check(&out.read(), Data::Exact);
            });
        }
    });
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct CountingAllocator;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: alloc::Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: alloc::Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// How often `work` takes memory from the heap on this thread.
pub fn allocations_in(work: impl FnOnce()) -> usize {
    let before = ALLOCATIONS.get();
    work();
    ALLOCATIONS.get() - before
}

#[derive(Debug)]
struct NoScratch;

// SAFETY: it never hands out memory.
unsafe impl ScratchAllocator for NoScratch {
    fn allocate(&self, bytes: usize, _: Device, _: RawStream) -> Result<u64> {
        Err(Error::OutOfMemory { bytes })
    }

    fn release(&self, _: u64) {}
}

fn a_warm_call_allocates_nothing(target: &Target) {
    target.each([[4, 512, 4096], [256, 256, 512]], |target, &shape| {
        let inputs = Case::new(E4M3, shape).generate();
        let placed = inputs.place(&target.stream.clone().with_allocator(&NoScratch));
        placed.run();
        let mut out = placed.new_output();
        let call = || placed.gemm().run(&placed.stream, out.tensor_mut()).unwrap();
        assert_eq!(allocations_in(call), 0);
        inputs.expected().check(&out.read(), Data::Exact);
    });
}

/// The same, short of the driver, where there is no GPU.
fn warm_planning_allocates_nothing(_: &Target) {
    let stream = Arc::<Recorder>::default().stream(DeviceSpec::named("h100").unwrap());
    let stream = stream.with_allocator(&NoScratch);
    // SAFETY: a recorder touches no memory.
    let call = || unsafe {
        let [a, b, out] = [1 << 30, 2 << 30, 3 << 30].map(|address| {
            Tensor::from_raw_parts(address, BF16, stream.device(), &[256; 2], &[256, 1]).unwrap()
        });
        Gemm::new(a, b.t()).run(&stream, TensorMut::assume_writable(out)).unwrap();
    };
    call();
    assert_eq!(allocations_in(call), 0);
}

/// Block FP8 in its short and its long chains, and a layer with every kind of part.
fn a_warm_layer_allocates_nothing(_: &Target) {
    let stream = Arc::<Recorder>::default().stream(DeviceSpec::named("h100").unwrap());
    let (shared, biases) = (Some((128, Format::BF16, Some(F32))), [Some(BF16); 2]);
    let fp8 = Model::new(BLOCK_FP8, [128, 128]);
    let variant =
        Model { shared, biases, interleaved: true, ..Model::new(Format::MXFP4, [128, 128]) };
    for model in [Model { tokens: 1, ..fp8 }, Model { tokens: 400, ..fp8 }, variant] {
        let placed = model.generate().place(&stream);
        let mut out = placed.new_output();
        placed.moe().run(&stream, out.tensor_mut()).unwrap();
        let call = || placed.moe().run(&stream, out.tensor_mut()).unwrap();
        assert_eq!(allocations_in(call), 0, "{model:?}");
    }
}

/// K is odd, so the graph also holds a repacking pass and its scratch memory.
fn a_cold_graph_replays_on_new_inputs(target: &Target) {
    let (gpu, stream) = (target.gpu.as_ref().unwrap(), &target.stream);
    // Other tests may have loaded one of these kernels, but not all three.
    let was_cold = FLOATS.into_iter().any(|dtype| {
        let case = Case {
            addend: Addend::Separate(dtype, Layout::ROWS),
            bias: Some((BF16, Layout::ROWS)),
            ..Case::new(F16, [70, 136, 103])
        };
        let mut inputs = case.generate();
        let mut placed = inputs.place(stream);
        let (mut out, loaded) = (placed.new_output(), gpu.loaded_kernels());
        let mut graph =
            stream.capture(|stream| placed.gemm().run(stream, out.tensor_mut())).unwrap();
        let was_cold = gpu.loaded_kernels() > loaded;
        out.read().assert_equals(&out.initial);

        for seed in 1..3 {
            inputs.a = Case { seed, ..case }.generate().a;
            let new_a = Placed::input(stream, &inputs.a.values, Layout::ROWS);
            copy(stream, new_a.tensor(), placed.a.values.tensor_mut());
            graph.replay().unwrap();
            inputs.expected().check(&out.read(), Data::Exact);
        }
        was_cold
    });
    assert!(was_cold, "no capture had to load a kernel");
}
