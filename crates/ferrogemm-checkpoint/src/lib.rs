//! Reads quantized safetensors checkpoints, and converts models to FP8, FP4 or INT4.
//!
//! [`Checkpoint`] reads any dialect into values and scales that `ferrogemm` multiplies, and
//! [`Conversion`] writes those that other tools read.

#![warn(missing_docs)]

mod checkpoint;
mod convert;
#[doc(hidden)]
pub mod dtype;
mod entry;
mod error;
#[doc(hidden)]
pub mod header;
#[doc(hidden)]
pub mod json;
mod layout;
mod pattern;
mod role;
mod scales;
mod scheme;
mod shards;
mod source;
mod stored;
mod weight;
#[doc(hidden)]
pub mod written;

pub use checkpoint::Checkpoint;
pub use convert::{Conversion, Summary};
pub use entry::Entry;
#[doc(hidden)]
pub use error::printable;
pub use error::{Error, Result};
pub use pattern::Pattern;
#[doc(hidden)]
pub use role::Role;
pub use scales::Scales;
#[doc(hidden)]
pub use scheme::{declared_formats, is_known_scheme};
pub use weight::QuantizedWeight;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
