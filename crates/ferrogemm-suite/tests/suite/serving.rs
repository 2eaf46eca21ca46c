//! Copies, events, graphs and frees, as a serving loop uses them.

use std::sync::{Barrier, Mutex};
use std::{panic, thread};

use ferrogemm::{
    Buffer, Device, DeviceSpec, Einsum, Error, Gemm, Gpu, RawStream, Result, ScratchAllocator,
    Stream, Tensor, bf16,
};
use ferrogemm_sim::Simulator;
use ferrogemm_suite::{Kind, Rng, Target, Test, tests};

use crate::faults;
use crate::streams::allocations_in;

/// Odd, so that a product repacks its operands into scratch memory.
const K: usize = 67;

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => random_copies_match_a_vector, a_pending_read_has_the_values_of_its_time,
            copies_stay_in_bounds, events_order_two_streams;
        &[Kind::Sim] => a_free_follows_every_stream_that_used_the_buffer, copies_and_frees_do_not_wait;
        &[Kind::Cpu] => a_replay_never_races_with_another_thread, threads_share_a_view_of_an_output;
    ];
    // Another test's wait for the whole device would break a capture, or end a long queue.
    let alone = tests![
        Kind::ALL => a_graph_replays_on_new_inputs, a_graph_outlives_its_buffers,
            a_capture_refuses_what_it_cannot_replay, a_vast_buffer_is_out_of_memory;
        Kind::KERNELS => a_graph_holds_the_scratch_memory_of_a_hook;
        &[Kind::Gpu] => a_warm_step_allocates_nothing, dropped_buffers_outlast_a_long_queue;
    ];
    tests.extend(alone.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

/// `y = x @ ones`, for two rows and three columns.
struct Sums {
    x: Buffer<bf16>,
    ones: Buffer<bf16>,
    y: Buffer<f32>,
}

impl Sums {
    fn new(stream: &Stream) -> Self {
        let (x, ones) = (stream.zeros(2 * K), stream.upload(&[bf16::ONE; 3 * K]));
        Self { x: x.unwrap(), ones: ones.unwrap(), y: stream.zeros(6).unwrap() }
    }

    fn run(&mut self, stream: &Stream) -> Result<()> {
        Gemm::new(self.x.tensor(&[2, K])?, self.ones.tensor(&[3, K])?.t())
            .run(stream, self.y.tensor_mut(&[2, 3])?)
    }

    fn set_ones(&mut self, stream: &Stream, count: usize) {
        stream.write(&[bf16::ONE; K][..count], &mut self.x, K).unwrap();
    }

    fn expected(count: usize) -> Vec<f32> {
        [[0.0; 3], [count as f32; 3]].concat()
    }
}

#[track_caller]
fn assert_blames<T>(result: Result<T>, name: &str) {
    faults::assert_blames(result.map(drop), name);
}

fn random_copies_match_a_vector(target: &Target) {
    let (stream, mut rng) = (&target.stream, Rng::with_seed(1));
    // The second has writes that are too long to be staged.
    for (len, steps) in [(100, 400), (400_000, 8)] {
        let mut models = [vec![0_i64; len], vec![0; len]];
        let [mut a, mut b] = [(); 2].map(|()| stream.zeros::<i64>(len).unwrap());
        for step in 0..steps {
            let count = if step == 0 { len } else { rng.usize(..=len / 2) };
            let [from, to] = [(); 2].map(|()| rng.usize(..=len - count));
            let (range, [model_a, model_b]) = (from..from + count, &mut models);
            match step % 4 {
                0 | 1 => {
                    let mut values: Vec<_> =
                        (0..count).map(|at| (step * len + at) as i64).collect();
                    stream.write(&values, &mut a, to).unwrap();
                    model_a[to..to + count].copy_from_slice(&values);
                    values.fill(-1);
                }
                2 if from.abs_diff(to) >= count => {
                    stream.copy_within(&mut a, range.clone(), to).unwrap();
                    model_a.copy_within(range, to);
                }
                2 => assert_blames(stream.copy_within(&mut a, range, to), "offset"),
                _ => {
                    stream.copy(&a, range.clone(), &mut b, to).unwrap();
                    model_b[to..to + count].copy_from_slice(&model_a[range]);
                }
            }
        }
        assert!([&a, &b].map(|buffer| stream.download(buffer).unwrap()) == models);
        let mut part = [0; 7];
        stream.read(&b, 50, &mut part).unwrap();
        assert_eq!(part, models[1][50..57]);
    }
}

fn a_pending_read_has_the_values_of_its_time(target: &Target) {
    let stream = &target.stream;
    let mut buffer = stream.zeros::<i32>(4).unwrap();
    let mut step = |value: i32| {
        stream.write(&[value, -value], &mut buffer, 2).unwrap();
        drop(stream.read_later(&buffer, ..).unwrap());
        stream.read_later(&buffer, 1..=2).unwrap()
    };
    let reads: Vec<_> = (0..80).map(&mut step).collect();
    assert!(stream.read_later(&buffer, 4..).unwrap().wait().unwrap().is_empty());
    drop(buffer);
    for (value, read) in (0..).zip(reads) {
        assert_eq!(read.wait().unwrap(), [0, value]);
        assert!(read.is_done().unwrap());
    }
}

fn copies_stay_in_bounds(target: &Target) {
    let stream = &target.stream;
    let [mut a, mut b] = [(); 2].map(|()| stream.upload(&[1_u8; 4]).unwrap());
    for offset in [3, 5, usize::MAX] {
        assert_blames(stream.write(&[0; 2], &mut a, offset), "offset");
        assert_blames(stream.read(&a, offset, &mut [0; 2]), "offset");
        assert_blames(stream.copy(&a, ..2, &mut b, offset), "offset");
    }
    for (start, last) in [(3, 1), (0, 4), (0, usize::MAX)] {
        assert_blames(stream.read_later(&a, start..=last), "range");
        assert_blames(stream.copy(&a, start..=last, &mut b, 0), "range");
    }
    if target.kind != Kind::Cpu {
        let mut host = Stream::cpu().zeros::<u8>(4).unwrap();
        assert_blames(stream.write(&[0], &mut host, 0), "buffer");
        assert_blames(stream.copy(&host, .., &mut a, 0), "from");
        assert_blames(stream.copy(&a, .., &mut host, 0), "to");
    }
    assert_eq!([a, b].map(|buffer| stream.download(&buffer).unwrap()), [[1; 4]; 2]);
}

fn events_order_two_streams(target: &Target) {
    let (first, second) = (&target.stream, target.new_stream());
    let (mut sums, start) = (Sums::new(first), first.record().unwrap());
    for count in 1..20 {
        sums.set_ones(first, count);
        sums.run(first).unwrap();
        second.wait(&first.record().unwrap()).unwrap();
        assert_eq!(second.download(&sums.y).unwrap(), Sums::expected(count));
    }
    let end = second.record().unwrap();
    Stream::cpu().wait(&end).unwrap();
    assert!(start.is_done().unwrap() && end.is_done().unwrap());
    assert!(!end.elapsed_since(&start).unwrap().is_zero());
    assert!(start.elapsed_since(&end).unwrap().is_zero());
    if target.kind != Kind::Cpu {
        assert_blames(end.elapsed_since(&Stream::cpu().record().unwrap()), "earlier");
    }
}

fn a_graph_replays_on_new_inputs(target: &Target) {
    let default = target.gpu.as_ref().map(Gpu::default_stream);
    for stream in [&target.stream].into_iter().chain(&default) {
        let (mut sums, mut kept) = (Sums::new(stream), stream.zeros::<f32>(3).unwrap());
        let mut by_einsum = stream.zeros::<f32>(6).unwrap();
        let graph = stream.capture(|stream| {
            stream.copy(&sums.y, 3.., &mut kept, 0)?;
            // Its validation makes views from raw parts.
            Einsum::new("mk,nk->mn", sums.x.tensor(&[2, K])?, sums.ones.tensor(&[3, K])?)?
                .run(stream, by_einsum.tensor_mut(&[2, 3])?)?;
            thread::scope(|scope| scope.spawn(|| sums.run(stream)).join().unwrap())
        });
        let mut graph = graph.unwrap();
        sums.set_ones(stream, 1);
        assert_eq!(stream.download(&sums.y).unwrap(), [0.0; 6]);
        for count in 1..4 {
            sums.set_ones(stream, count);
            graph.replay().unwrap();
            assert_eq!(stream.download(&sums.y).unwrap(), Sums::expected(count));
            assert_eq!(stream.download(&by_einsum).unwrap(), Sums::expected(count));
            assert_eq!(stream.download(&kept).unwrap(), [count as f32 - 1.0; 3]);
        }
    }
}

fn a_graph_outlives_its_buffers(target: &Target) {
    let stream = &target.stream;
    let (mut sums, mut out) = (Sums::new(stream), stream.zeros::<f32>(6).unwrap());
    sums.set_ones(stream, 5);
    let graph = stream.capture(|stream| {
        sums.run(stream)?;
        stream.copy(&sums.y, .., &mut out, 0)?;
        drop(sums);
        Ok(())
    });
    // These would take the place of freed memory.
    let others = [2 * K, 3 * K, 12].map(|len| stream.upload(&vec![bf16::NAN; len]).unwrap());
    graph.unwrap().replay().unwrap();
    assert_eq!(stream.download(&out).unwrap(), Sums::expected(5));
    assert!(stream.download(&others[2]).unwrap().iter().all(|value| value.is_nan()));
}

fn a_capture_refuses_what_it_cannot_replay(target: &Target) {
    let outer = &target.stream;
    let (mut sums, event) = (Sums::new(outer), outer.record().unwrap());
    let (mut other, mut escaped) = (outer.capture(|_| Ok(())).unwrap(), None);
    let graph = outer.capture(|stream| {
        assert_blames(stream.zeros::<u8>(1), "stream");
        assert_blames(stream.upload(&[1_u8]), "stream");
        assert_blames(stream.write(&[1.0], &mut sums.y, 0), "stream");
        assert_blames(stream.download(&sums.y), "stream");
        assert_blames(stream.read_later(&sums.y, ..), "stream");
        assert_blames(stream.synchronize(), "stream");
        assert_blames(stream.record(), "stream");
        assert_blames(stream.wait(&event), "stream");
        assert_blames(stream.capture(|_| Ok(())), "stream");
        assert_blames(sums.run(outer), "stream");
        assert_blames(other.replay(), "stream");
        escaped = Some(stream.clone());
        sums.run(stream)
    });
    assert_blames(sums.run(&escaped.unwrap()), "stream");
    let fail = |_: &Stream| panic::resume_unwind(Box::new(()));
    assert!(panic::catch_unwind(panic::AssertUnwindSafe(|| outer.capture(fail))).is_err());
    sums.set_ones(outer, 2);
    graph.unwrap().replay().unwrap();
    assert_eq!(outer.download(&sums.y).unwrap(), Sums::expected(2));

    let (host, driver) = ([bf16::ZERO; 3 * K], target.gpu.as_ref().map(Gpu::driver));
    let address = driver.map_or(host.as_ptr() as u64, |driver| driver.allocate(6 * K).unwrap());
    // SAFETY: the memory is written before the replay, and freed after it has been waited for.
    unsafe {
        driver.inspect(|driver| driver.fill_with_zeros(address, 6 * K, RawStream(0)).unwrap());
        let dtype = ferrogemm::DType::BF16;
        let zeros =
            Tensor::from_raw_parts(address, dtype, outer.device(), &[K, 3], &[1, K]).unwrap();
        let mut multiply = |stream: &Stream| {
            Gemm::new(sums.x.tensor(&[2, K])?, zeros).run(stream, sums.y.tensor_mut(&[2, 3])?)
        };
        assert_blames(outer.capture(&mut multiply), "capture");
        outer.capture_unchecked(multiply).unwrap().replay().unwrap();
        assert_eq!(outer.download(&sums.y).unwrap(), [0.0; 6]);
        driver.inspect(|driver| driver.free(address).unwrap());
    }
}

fn a_vast_buffer_is_out_of_memory(target: &Target) {
    let vast = if target.kind == Kind::Cpu { 1 << 58 } else { 1 << 38 };
    for len in [vast, 1 << 58] {
        let result = target.stream.zeros::<f32>(len);
        assert!(matches!(result, Err(Error::OutOfMemory { .. })), "{result:?}");
    }
}

#[derive(Debug)]
struct Hook {
    gpu: Gpu,
    lent: Mutex<Vec<u64>>,
}

// SAFETY: each block is new, and its free waits for the device.
unsafe impl ScratchAllocator for Hook {
    fn allocate(&self, bytes: usize, _: Device, _: RawStream) -> Result<u64> {
        self.gpu
            .driver()
            .allocate(bytes)
            .inspect(|&address| self.lent.lock().unwrap().push(address))
    }

    fn release(&self, address: u64) {
        self.lent.lock().unwrap().retain(|&lent| lent != address);
        // SAFETY: the library has given it up.
        unsafe { self.gpu.driver().free(address).unwrap() }
    }
}

fn a_graph_holds_the_scratch_memory_of_a_hook(target: &Target) {
    let hook =
        Box::leak(Box::new(Hook { gpu: target.gpu.clone().unwrap(), lent: Mutex::default() }));
    let (stream, lent) =
        (target.stream.clone().with_allocator(hook), || hook.lent.lock().unwrap().len());
    let mut sums = Sums::new(&stream);
    let once = stream.capture(|stream| sums.run(stream)).unwrap();
    let blocks = lent();
    assert!(blocks > 0);
    let mut thrice = stream.capture(|stream| (0..3).try_for_each(|_| sums.run(stream))).unwrap();
    assert_eq!(lent(), blocks, "calls and graphs take turns with the blocks");
    drop(once);
    sums.set_ones(&stream, 3);
    thrice.replay().unwrap();
    drop(thrice);
    assert_eq!((lent(), stream.download(&sums.y).unwrap()), (0, Sums::expected(3)));
}

fn simulator() -> Simulator {
    Simulator::new(DeviceSpec::named("h100").unwrap(), 1)
}

/// The simulator refuses a free that nothing orders after a use.
fn a_free_follows_every_stream_that_used_the_buffer(_: &Target) {
    let simulator = simulator();
    let gpu = simulator.gpu();
    Sums::new(&gpu.default_stream()).run(&gpu.default_stream()).unwrap();
    let kernels = simulator.allocations();
    for (streams, uses_default) in [(1, false), (3, false), (10, false), (1, true)] {
        let mut sums = Sums::new(&gpu.new_stream().unwrap());
        (1..streams).for_each(|_| sums.run(&gpu.new_stream().unwrap()).unwrap());
        let last = if uses_default { gpu.default_stream() } else { gpu.new_stream().unwrap() };
        let mut graph = last.capture(|stream| sums.run(stream)).unwrap();
        drop(sums);
        graph.replay().unwrap();
        drop(graph);
        assert_eq!(simulator.last_fault().map(|fault| fault.to_string()), None);
        assert_eq!(simulator.allocations(), kernels);
    }

    let (driver, mut sums) = (gpu.driver(), Sums::new(&gpu.default_stream()));
    let (address, dtype) = (driver.allocate(6 * K).unwrap(), ferrogemm::DType::BF16);
    // SAFETY: the simulator checks every access.
    unsafe {
        let b = Tensor::from_raw_parts(address, dtype, gpu.device(), &[K, 3], &[1, K]).unwrap();
        let product = Gemm::new(sums.x.tensor(&[2, K]).unwrap(), b);
        product.run(&gpu.new_stream().unwrap(), sums.y.tensor_mut(&[2, 3]).unwrap()).unwrap();
        assert!(driver.free_async(address, RawStream(0)).is_err(), "the check itself works");
    }
}

/// On the simulator, work is done only once the host has waited for it.
fn copies_and_frees_do_not_wait(_: &Target) {
    let gpu = simulator().gpu();
    let (first, second) = (gpu.new_stream().unwrap(), gpu.new_stream().unwrap());
    let (mut sums, mut spare) = (Sums::new(&first), first.zeros::<f32>(6).unwrap());
    sums.run(&first).unwrap();
    let event = first.record().unwrap();
    sums.set_ones(&first, 1);
    second.wait(&event).unwrap();
    second.copy(&sums.y, .., &mut spare, 0).unwrap();
    let read = second.read_later(&spare, ..).unwrap();
    drop((sums, spare));
    assert!(!event.is_done().unwrap() && !read.is_done().unwrap());
    read.wait().unwrap();
    assert!(event.is_done().unwrap());
}

fn a_replay_never_races_with_another_thread(target: &Target) {
    const LEN: usize = 1 << 16;
    let stream = &target.stream;
    let [ones, twos, mut shared] = [1_u8, 2, 1].map(|value| stream.upload(&[value; LEN]).unwrap());
    let mut copy_of =
        |from| stream.capture(|stream| stream.copy(from, .., &mut shared, 0)).unwrap();
    let graphs = [copy_of(&ones), copy_of(&twos)];
    thread::scope(|scope| {
        for mut graph in graphs {
            scope.spawn(move || (0..2000).for_each(|_| drop(graph.replay())));
        }
        let mut values = [0; LEN];
        for _ in 0..2000 {
            match stream.read(&shared, 0, &mut values) {
                Ok(()) => assert!(values == [values[0]; LEN]),
                refused => assert_blames(refused, "buffer"),
            }
        }
    });
    stream.write(&[3], &mut shared, 0).expect("every claim has ended");
}

fn threads_share_a_view_of_an_output(target: &Target) {
    let stream = &target.stream;
    let mut shared = stream.upload(&[bf16::ONE; 8 * K]).unwrap();
    let output = shared.tensor_mut(&[8, K]).unwrap();
    let (x, start) = (output.as_tensor(), Barrier::new(4));
    let read = || {
        let mut y = stream.zeros::<f32>(64).unwrap();
        start.wait();
        for _ in 0..200 {
            Gemm::new(x, x.t()).run(stream, y.tensor_mut(&[8, 8]).unwrap()).unwrap();
        }
        assert_eq!(stream.download(&y).unwrap(), [K as f32; 64]);
    };
    thread::scope(|scope| (0..4).for_each(|_| drop(scope.spawn(read))));
}

fn a_warm_step_allocates_nothing(target: &Target) {
    let stream = &target.stream;
    let mut sums = Sums::new(stream);
    let mut graph = stream.capture(|stream| sums.run(stream)).unwrap();
    let mut step = || {
        sums.set_ones(stream, 4);
        graph.replay().unwrap();
        stream.wait(&stream.record().unwrap()).unwrap();
        assert_eq!(stream.read_later(&sums.y, 5..).unwrap().wait().unwrap(), [4.0]);
    };
    step();
    assert_eq!(allocations_in(step), 0);
}

/// A free that came early would hand the operands to the zeros, and spoil the product.
fn dropped_buffers_outlast_a_long_queue(target: &Target) {
    const N: usize = 4096;
    let (first, second) = (&target.stream, target.new_stream());
    let (a, mut out) =
        (first.upload(&vec![bf16::ONE; N * N]).unwrap(), first.zeros(N * N).unwrap());
    let product = Gemm::new(a.tensor(&[N, N]).unwrap(), a.tensor(&[N, N]).unwrap().t());
    let graph = second
        .capture(|stream| (0..100).try_for_each(|_| product.run(stream, out.tensor_mut(&[N, N])?)));
    let mut graph = graph.unwrap();
    (0..20).for_each(|_| graph.replay().unwrap());
    let end = second.record().unwrap();
    drop((graph, a));
    let was_waited_for = end.is_done().unwrap();
    let _zeros = first.zeros::<bf16>(N * N).unwrap();
    assert!(second.download::<f32>(&out).unwrap() == vec![N as f32; N * N]);
    assert!(!was_waited_for, "a drop waited for the queue");
}
