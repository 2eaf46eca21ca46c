//! One case on one device: its buffers, its check and its timing.

use std::time::Duration;

use ferrogemm::internals::{Array, Operation, Part, ProductCase, Timer};
use ferrogemm::{Device, Stream};

use super::bytes_read;
use super::data::{HostTensor, Inputs};
use crate::Result;

/// Several times a GPU's L2 cache, so that each call's inputs come from memory.
const ROTATION_BYTES: f64 = 150e6;
const MOST_COPIES: usize = 256;
const GRAPH_SECONDS: f64 = 1e-3;
const CPU_SECONDS: f64 = 10e-3;
const MOST_CALLS: usize = 4096;
const TIMINGS: usize = 7;

pub struct Workload {
    stream: Stream,
    host: Inputs,
    /// Copies of all inputs.
    copies: Vec<Vec<(Part, Array)>>,
    /// One for each copy where the output is read too, or else one in all.
    outputs: Vec<Array>,
}

impl Workload {
    pub fn new(case: &ProductCase, stream: &Stream) -> Result<Self> {
        let (host, stream) = (Inputs::random(*case)?, stream.clone());
        let mut workload = Self { stream, host, copies: Vec::new(), outputs: Vec::new() };
        workload.add_copy()?;
        Ok(workload)
    }

    /// Runs once and returns the relative error. Call it first, while the output is as it began.
    pub fn verify(&mut self) -> Result<f64> {
        self.enqueue(&self.stream.clone(), 0)?;
        self.host.verify(&self.outputs[0].download(&self.stream)?)
    }

    /// The median time of one call under the settings of each of the stream's clones.
    pub fn seconds_per_call(&mut self, streams: &[Stream]) -> Result<Vec<f64>> {
        let (copies, target_seconds) = match self.stream.device() {
            Device::Cpu => (1, CPU_SECONDS),
            _ => ((ROTATION_BYTES / bytes_read(&self.host.case)?).ceil() as usize, GRAPH_SECONDS),
        };
        let copies = copies.clamp(1, MOST_COPIES);
        while self.copies.len() < copies {
            self.add_copy()?;
        }
        let estimate = self.time(&streams[..1], copies, 1)?[0];
        let calls = ((target_seconds / estimate) as usize).clamp(1, MOST_CALLS);
        self.time(streams, calls.next_multiple_of(copies), TIMINGS)
    }

    fn add_copy(&mut self) -> ferrogemm::Result<()> {
        let upload = |HostTensor { layout, bytes }: &HostTensor| {
            Array::upload(&self.stream, layout.dtype, &layout.shape, bytes)
        };
        let copy = self.host.parts.iter().map(|(part, tensor)| Ok((*part, upload(tensor)?)));
        self.copies.push(copy.collect::<ferrogemm::Result<_>>()?);
        if self.outputs.is_empty() || self.host.case.kind.accumulates {
            self.outputs.push(upload(&self.host.initial)?);
        }
        Ok(())
    }

    fn enqueue(&mut self, stream: &Stream, call: usize) -> ferrogemm::Result<()> {
        let (copy, output) = (&self.copies[call % self.copies.len()], call % self.outputs.len());
        let view =
            |part| Ok(copy.iter().find(|input| input.0 == part).expect("it is an input").1.view());
        self.host.case.product(view)?.dispatch(stream, [self.outputs[output].view_mut()])
    }

    fn time(&mut self, streams: &[Stream], calls: usize, rounds: usize) -> Result<Vec<f64>> {
        let timer = Timer { calls, rounds, pause: Duration::ZERO };
        // SAFETY: the calls use only the workload's own arrays.
        Ok(unsafe { timer.seconds_per_call(streams, |stream, call| self.enqueue(stream, call))? })
    }
}
