//! One case on one device: its buffers, its check and its timing.

use std::time::{Duration, Instant};

use ferrogemm::internals::Graph;
use ferrogemm::{Buffer, Device, E4M3, Stream, bf16};

use super::data::{HostFactor, Inputs, Number};
use crate::Result;
use crate::case::{Case, Op};

/// Several times a GPU's L2 cache, so that each call's inputs come from memory.
const ROTATION_BYTES: f64 = 150e6;
const MOST_COPIES: usize = 256;
const GRAPH_SECONDS: f64 = 1e-3;
const CPU_SECONDS: f64 = 10e-3;
const MOST_CALLS: usize = 4096;
const TIMINGS: usize = 7;

pub trait Workload {
    /// Runs once and returns the relative error. Call it first, while the output is as it began.
    fn verify(&mut self) -> Result<f64>;

    /// The median time of one call under the settings of each of the stream's clones. They take
    /// turns, so that all meet the same clocks.
    fn seconds_per_call(&mut self, streams: &[Stream]) -> Result<Vec<f64>>;
}

pub fn prepare(case: Case, stream: &Stream) -> Result<Box<dyn Workload>> {
    Ok(match case.op {
        Op::Fp8 => Box::new(Buffers::<E4M3, bf16>::new(case, stream)?),
        Op::Wgrad => Box::new(Buffers::<E4M3, f32>::new(case, stream)?),
        Op::Bf16 => Box::new(Buffers::<bf16, bf16>::new(case, stream)?),
    })
}

struct Buffers<In: Number, Out: Number> {
    case: Case,
    stream: Stream,
    host: Inputs<In, Out>,
    /// Copies of both factors' values and scales.
    copies: Vec<[(Buffer<In>, Buffer<f32>); 2]>,
    /// One for each copy where the output is read too, or else one in all.
    outputs: Vec<Buffer<Out>>,
}

impl<In: Number, Out: Number> Buffers<In, Out> {
    fn new(case: Case, stream: &Stream) -> Result<Self> {
        let (host, stream) = (Inputs::random(case)?, stream.clone());
        let mut buffers = Self { case, stream, host, copies: Vec::new(), outputs: Vec::new() };
        buffers.add_copy()?;
        Ok(buffers)
    }

    fn add_copy(&mut self) -> ferrogemm::Result<()> {
        let upload = |factor: &HostFactor<In>| -> ferrogemm::Result<_> {
            Ok((self.stream.upload(&factor.values)?, self.stream.upload(&factor.scales)?))
        };
        self.copies.push([upload(&self.host.factors[0])?, upload(&self.host.factors[1])?]);
        if self.outputs.is_empty() || self.case.op.accumulates() {
            self.outputs.push(self.stream.upload(&self.host.initial)?);
        }
        Ok(())
    }

    fn enqueue(&mut self, stream: &Stream, calls: usize) -> ferrogemm::Result<()> {
        let sizes = self.case.factors();
        for call in 0..calls {
            let [a, b] = [0, 1].map(|side| {
                let (values, scales) = &self.copies[call % self.copies.len()][side];
                sizes[side].operand(|shape| values.tensor(shape), |shape| scales.tensor(shape))
            });
            let output = call % self.outputs.len();
            let out = self.outputs[output].tensor_mut(&self.case.out_shape())?;
            self.case.op.gemm([a?, b?]).run(stream, out)?;
        }
        Ok(())
    }

    /// For each stream, the median time of one call over `timings` runs of `calls` calls.
    fn time(&mut self, streams: &[Stream], calls: usize, timings: usize) -> Result<Vec<f64>> {
        let mut contestants = Vec::new();
        for stream in streams {
            let graph = (stream.device() != Device::Cpu)
                .then(|| Graph::capture(stream, || self.enqueue(stream, calls)));
            contestants.push((stream, graph.transpose()?, Vec::new()));
        }
        for _ in 0..timings {
            for (stream, graph, times) in &mut contestants {
                let start = Instant::now();
                times.push(match graph {
                    // SAFETY: the buffers outlive the graph, and timing waits for its end.
                    Some(graph) => unsafe { graph.time()? },
                    None => self.enqueue(stream, calls).map(|()| start.elapsed())?,
                });
            }
        }
        let median = |mut times: Vec<Duration>| *times.select_nth_unstable(timings / 2).1;
        let per_call = |(_, _, times)| median(times).as_secs_f64() / calls as f64;
        Ok(contestants.into_iter().map(per_call).collect())
    }
}

impl<In: Number, Out: Number> Workload for Buffers<In, Out> {
    fn verify(&mut self) -> Result<f64> {
        self.enqueue(&self.stream.clone(), 1)?;
        self.host.verify(&self.stream.download(&self.outputs[0])?)
    }

    fn seconds_per_call(&mut self, streams: &[Stream]) -> Result<Vec<f64>> {
        let (copies, target_seconds) = match self.stream.device() {
            Device::Cpu => (1, CPU_SECONDS),
            _ => ((ROTATION_BYTES / self.case.input_bytes()).ceil() as usize, GRAPH_SECONDS),
        };
        let copies = copies.clamp(1, MOST_COPIES);
        while self.copies.len() < copies {
            self.add_copy()?;
        }
        let estimate = self.time(&streams[..1], copies, 1)?[0];
        let calls = ((target_seconds / estimate) as usize).clamp(1, MOST_CALLS);
        self.time(streams, calls.next_multiple_of(copies), TIMINGS)
    }
}
