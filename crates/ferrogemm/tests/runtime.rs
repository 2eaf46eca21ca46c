//! Buffers, threads, graphs and the cost of a warm call.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;

use ferrogemm::internals::{
    Artifact, BuildOptions, Driver, Function, Launch, RawStream, TensorMap, TensorMapSpec,
};
use ferrogemm::{Buffer, DeviceSpec, Error, Gemm, Gpu, Result, Stream, bf16};
use ferrogemm_sim::Simulator;

const SIZE: usize = 64;
const SHAPE: &[usize] = &[SIZE, SIZE];

/// Dropping a buffer of the default stream waits for the whole device, which would break another test's capture.
fn take_turns() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn real_or_simulated_gpu() -> Gpu {
    Gpu::open(0).unwrap_or_else(|_| Simulator::new(DeviceSpec::named("h100").unwrap(), 1).gpu())
}

fn filled(stream: &Stream, value: f32) -> Buffer<bf16> {
    stream.upload(&[bf16::from_f32(value); SIZE * SIZE]).unwrap()
}

/// `out += a @ b.t()`
fn add_product(
    stream: &Stream,
    a: &Buffer<bf16>,
    b: &Buffer<bf16>,
    out: &mut Buffer<f32>,
) -> Result<()> {
    Gemm::new(a.tensor(SHAPE)?, b.tensor(SHAPE)?.t())
        .accumulate()
        .run(stream, out.tensor_mut(SHAPE)?)
}

#[test]
fn buffers_behave_alike_on_every_device() {
    let _turn = take_turns();
    let (cpu, gpu) = (Stream::cpu(), real_or_simulated_gpu());
    for stream in [cpu.clone(), gpu.default_stream(), gpu.new_stream().unwrap()] {
        for len in [0, 1, 1001] {
            let values: Vec<i32> = (1..=len as i32).collect();
            let mut buffer = stream.upload(&values).unwrap();
            assert_eq!((buffer.len(), buffer.device()), (len, stream.device()));
            assert_eq!(stream.download(&buffer).unwrap(), values);
            assert_eq!(buffer.tensor(&[len, 1]).unwrap().device(), stream.device());
            assert!(buffer.tensor(&[len + 1]).is_err() && buffer.tensor_mut(&[len + 1]).is_err());
            assert_eq!(stream.download(&stream.zeros::<u8>(len).unwrap()).unwrap(), vec![0; len]);
        }
        for len in [1 << 58, usize::MAX] {
            assert!(matches!(stream.zeros::<f32>(len), Err(Error::OutOfMemory { .. })));
        }
    }
    for (maker, reader) in [(&cpu, &gpu.default_stream()), (&gpu.default_stream(), &cpu)] {
        let result = reader.download(&maker.upload(&[1_u8]).unwrap());
        assert!(matches!(result, Err(Error::InvalidArgument { argument: "buffer", .. })));
    }
}

#[cfg(feature = "candle")]
#[test]
fn the_element_types_of_candle_stand_for_ours() -> Result<()> {
    use ferrogemm::{Dequantize, Operand, Route, Tensor, TensorMut};

    let (values, mut wide) = ([0.5, -448.0, 3.0, 0.0].map(float8::F8E4M3::from_f32), [0.0_f32; 4]);
    let (values, scale) =
        (Tensor::from_slice(&values, &[1, 4])?, Tensor::from_slice(&[2.0_f32], &[1, 1])?);
    Dequantize::new(Operand::scaled(values, scale))
        .run(&Stream::cpu(), TensorMut::from_slice(&mut wide, &[1, 4])?)?;
    assert_eq!(wide, [1.0, -896.0, 6.0, 0.0]);

    let (mut ids, mut weights) = ([0_u32; 2], [0.0_f32; 2]);
    Route::softmax(Tensor::from_slice(&wide, &[1, 4])?).run(
        &Stream::cpu(),
        TensorMut::from_slice(&mut ids, &[1, 2])?,
        TensorMut::from_slice(&mut weights, &[1, 2])?,
    )?;
    assert_eq!(ids, [2, 0]);
    Ok(())
}

#[test]
fn a_missing_gpu_is_an_error() {
    let result = Gpu::open(Gpu::count());
    assert!(matches!(result, Err(Error::Unavailable(_) | Error::InvalidArgument { .. })));
}

#[test]
fn eight_new_threads_on_eight_streams_load_one_kernel() {
    let _turn = take_turns();
    let gpu = real_or_simulated_gpu();
    let loaded = gpu.loaded_kernels();
    let work = |value: f32| {
        let stream = gpu.new_stream().unwrap();
        let (a, b) = (filled(&stream, value), filled(&stream, 1.0));
        let mut out = stream.zeros(SIZE * SIZE).unwrap();
        (0..3).for_each(|_| add_product(&stream, &a, &b, &mut out).unwrap());
        assert_eq!(stream.download(&out).unwrap(), [3.0 * value * SIZE as f32; SIZE * SIZE]);
    };
    thread::scope(|scope| (1..=8).for_each(|value| drop(scope.spawn(move || work(value as f32)))));
    assert_eq!(gpu.loaded_kernels(), loaded + 1);
}

#[test]
fn a_graph_captured_while_compiling_replays_on_new_inputs() -> Result<()> {
    let _turn = take_turns();
    let gpu = real_or_simulated_gpu();
    let (stream, loaded) = (gpu.new_stream()?, gpu.loaded_kernels());
    let (ones, mut a, mut out) = (filled(&stream, 1.0), filled(&stream, 2.0), filled(&stream, 0.0));
    let multiply_by_ones = |stream: &Stream, a: &Buffer<bf16>, out: &mut Buffer<bf16>| {
        Gemm::new(a.tensor(SHAPE)?, ones.tensor(SHAPE)?.t()).run(stream, out.tensor_mut(SHAPE)?)
    };
    let mut graph =
        stream.capture(|stream| (0..2).try_for_each(|_| multiply_by_ones(stream, &a, &mut out)))?;
    assert_eq!(gpu.loaded_kernels(), loaded + 1);
    assert_eq!(stream.download(&out)?, [bf16::ZERO; SIZE * SIZE]);

    for value_of_a in [2, SIZE] {
        graph.replay()?;
        let expected = bf16::from_f32((value_of_a * SIZE) as f32);
        assert_eq!(stream.download(&out)?, [expected; SIZE * SIZE]);
        multiply_by_ones(&stream, &ones, &mut a)?;
    }
    Ok(())
}

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct CountingAllocator;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Accepts launches and runs nothing, so that every allocation counted is the library's.
struct IdleDriver;

fn refuse<T>() -> Result<T> {
    Err(Error::Unsupported("a warm call only encodes tensor maps and launches".into()))
}

#[rustfmt::skip]
impl Driver for IdleDriver {
    fn allocate(&self, _: usize) -> Result<u64> { refuse() }
    unsafe fn free(&self, _: u64) -> Result<()> { refuse() }
    unsafe fn allocate_async(&self, _: usize, _: RawStream) -> Result<u64> { refuse() }
    unsafe fn free_async(&self, _: u64, _: RawStream) -> Result<()> { refuse() }
    unsafe fn copy_to_device(&self, _: u64, _: &[u8], _: RawStream) -> Result<()> { refuse() }
    unsafe fn copy_to_host(&self, _: &mut [u8], _: u64, _: RawStream) -> Result<()> { refuse() }
    fn create_stream(&self) -> Result<RawStream> { refuse() }
    unsafe fn destroy_stream(&self, _: RawStream) -> Result<()> { refuse() }
    unsafe fn synchronize(&self, _: RawStream) -> Result<()> { refuse() }
    fn load(&self, _: &Artifact, _: u32) -> Result<Function> { Ok(Function(1)) }
    fn encode_tensor_map(&self, _: &TensorMapSpec) -> Result<TensorMap> { Ok(TensorMap::default()) }
    unsafe fn launch(&self, _: Function, _: &Launch, _: RawStream, _: &[u8]) -> Result<()> { Ok(()) }
}

#[test]
fn a_warm_call_neither_allocates_nor_waits() {
    let _turn = take_turns();
    let gpu = real_or_simulated_gpu();
    let owner = gpu.default_stream();
    let (a, mut out) = (filled(&owner, 1.0), owner.zeros(SIZE * SIZE).unwrap());
    let idle =
        Gpu::with_driver(0, gpu.spec().clone(), Arc::new(IdleDriver), BuildOptions::default());
    let stream = idle.default_stream();
    add_product(&stream, &a, &a, &mut out).unwrap();
    let before = ALLOCATIONS.get();
    add_product(&stream, &a, &a, &mut out).unwrap();
    assert_eq!(ALLOCATIONS.get(), before);
}
