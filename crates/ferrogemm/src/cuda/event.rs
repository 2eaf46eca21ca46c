//! Points in a stream's work, to wait for and to time.

use std::time::{Duration, Instant};

use super::driver::RawEvent;
use crate::{Device, Error, Gpu, Result, Stream};

#[derive(Debug)]
pub(super) struct DeviceEvent {
    gpu: Gpu,
    pub raw: RawEvent,
}

impl DeviceEvent {
    pub fn new(gpu: &Gpu, is_timed: bool) -> Result<Self> {
        Ok(Self { raw: gpu.driver().create_event(is_timed)?, gpu: gpu.clone() })
    }
}

impl Drop for DeviceEvent {
    fn drop(&mut self) {
        // SAFETY: the event is not used again, and the driver lets waits for it finish.
        if let Err(error) = unsafe { self.gpu.driver().destroy_event(self.raw) } {
            log::warn!("could not destroy an event: {error}");
        }
    }
}

/// The end of the work that a stream had been given when [`Stream::record`] was called.
///
/// ```
/// use ferrogemm::Stream;
///
/// let (producer, consumer) = (Stream::cpu(), Stream::cpu());
/// let mut buffer = producer.zeros::<i32>(4)?;
/// let start = producer.record()?;
/// producer.write(&[7], &mut buffer, 2)?;
/// let written = producer.record()?;
/// consumer.wait(&written)?;
/// assert_eq!(consumer.download(&buffer)?, [0, 0, 7, 0]);
/// println!("{:?}", written.elapsed_since(&start)?);
/// # Ok::<(), ferrogemm::Error>(())
/// ```
#[derive(Debug)]
pub struct Event(Point);

#[derive(Debug)]
enum Point {
    Host(Instant),
    Device(DeviceEvent),
}

impl Event {
    /// Whether the work has finished. It does not wait.
    pub fn is_done(&self) -> Result<bool> {
        let Point::Device(event) = &self.0 else { return Ok(true) };
        // SAFETY: the event is live.
        unsafe { event.gpu.driver().is_event_done(event.raw) }
    }

    /// Waits until the work has finished.
    pub fn synchronize(&self) -> Result<()> {
        let Point::Device(event) = &self.0 else { return Ok(()) };
        // SAFETY: the event is live.
        unsafe { event.gpu.driver().synchronize_event(event.raw) }
    }

    /// Waits for both events, which must be of one device, and returns that device's time between
    /// them. It is zero if `earlier` was in fact later.
    pub fn elapsed_since(&self, earlier: &Self) -> Result<Duration> {
        match (&earlier.0, &self.0) {
            (Point::Host(start), Point::Host(end)) => Ok(end.duration_since(*start)),
            (Point::Device(start), Point::Device(end)) if start.gpu.is(&end.gpu) => {
                earlier.synchronize()?;
                self.synchronize()?;
                // SAFETY: both events are live, and of this driver.
                unsafe { end.gpu.driver().time_between(start.raw, end.raw) }
            }
            _ => Err(Error::invalid(
                "earlier",
                format!("an event on {}", self.device()),
                format!("one on {}", earlier.device()),
            )),
        }
    }

    fn device(&self) -> Device {
        match &self.0 {
            Point::Host(_) => Device::Cpu,
            Point::Device(event) => event.gpu.device(),
        }
    }
}

impl Stream {
    /// Marks the end of everything enqueued so far.
    pub fn record(&self) -> Result<Event> {
        self.refuse_capture("record an event")?;
        let Some(queue) = self.queue() else { return Ok(Event(Point::Host(Instant::now()))) };
        let event = DeviceEvent::new(&queue.gpu, true)?;
        // SAFETY: the event and a queue's stream are live.
        unsafe { queue.gpu.driver().record_event(event.raw, queue.raw)? };
        Ok(Event(Point::Device(event)))
    }

    /// Holds this stream's later work back until the event, which may be of any device. The caller
    /// waits only if this is a CPU stream.
    pub fn wait(&self, event: &Event) -> Result<()> {
        self.refuse_capture("wait for an event")?;
        match (self.queue(), &event.0) {
            // SAFETY: both are live, and known to the driver.
            (Some(queue), Point::Device(event)) if queue.gpu.shares_driver(&event.gpu) => unsafe {
                queue.gpu.driver().wait_for_event(queue.raw, event.raw)
            },
            _ => event.synchronize(),
        }
    }
}
