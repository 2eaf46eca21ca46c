//! Memory for the intermediate results of one job, on any device.

use std::borrow::Cow;

use crate::cpu::zeros;
use crate::cuda::queue::Queue;
use crate::cuda::scratch::Scratch;
use crate::{Error, Result};

/// It serves the work that is enqueued while it lives.
pub(crate) struct Temporary<'q> {
    pub address: u64,
    _host: Vec<f32>,
    _device: Option<Scratch<'q>>,
}

impl<'q> Temporary<'q> {
    /// On the queue's GPU, or without one on the host. `bytes` may have saturated.
    pub fn new(queue: Option<&'q Queue>, bytes: usize) -> Result<Self> {
        Self::on(queue.map(Cow::Borrowed), bytes)
    }

    /// The same, for later calls too.
    pub fn lasting(queue: Option<&Queue>, bytes: usize) -> Result<Self> {
        Self::on(queue.cloned().map(Cow::Owned), bytes)
    }

    fn on(queue: Option<Cow<'q, Queue>>, bytes: usize) -> Result<Self> {
        if bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory { bytes });
        }
        let device = queue.map(|queue| Scratch::on(queue, bytes)).transpose()?;
        let mut host = zeros(if device.is_some() { 0 } else { bytes.div_ceil(size_of::<f32>()) })?;
        let address = device.as_ref().map_or(host.as_mut_ptr() as u64, Scratch::address);
        Ok(Self { address, _host: host, _device: device })
    }
}
