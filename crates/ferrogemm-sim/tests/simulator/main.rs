//! Tests of the simulator itself. One binary, since linking takes longer than running them.

mod arithmetic;
mod causality;
mod compiled_code;
mod copies;
mod driver_rules;
mod harness;
mod memory_rules;
mod planted_faults;
mod planted_races;
mod synchronisation;
mod tensor_cores;
mod tensor_memory;
mod warp_products;
mod warps;
