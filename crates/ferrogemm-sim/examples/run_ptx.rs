//! Runs one kernel of a PTX file on a simulated B200.
//!
//! `run_ptx PTX KERNEL SEED BLOCKS THREADS CLUSTER SHARED_BYTES [ARGUMENT]...`
//!
//! Each argument takes 64 bits. It is a number, or a file that the kernel gets as a buffer and
//! that holds the buffer's contents afterwards.

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use ferrogemm::DeviceSpec;
use ferrogemm::internals::{Artifact, Launch, RawStream};
use ferrogemm_sim::Simulator;

fn run(words: &[String]) -> Result<(), Box<dyn Error>> {
    let [ptx, name, seed, blocks, threads, cluster, shared_bytes, arguments @ ..] = words else {
        return Err(
            "usage: PTX KERNEL SEED BLOCKS THREADS CLUSTER SHARED_BYTES [ARGUMENT]...".into()
        );
    };
    let launch = Launch {
        grid: [blocks.parse()?, 1, 1],
        threads: threads.parse()?,
        cluster: cluster.parse()?,
        shared_bytes: shared_bytes.parse()?,
        dependent: false,
    };
    let gpu = Simulator::new(DeviceSpec::named("b200")?, seed.parse()?).gpu();
    let (driver, stream) = (gpu.driver(), RawStream::default());
    let artifact =
        Artifact { name: name.clone(), ptx: fs::read_to_string(ptx)?, ..Artifact::default() };
    let function = driver.load(&artifact, launch.shared_bytes)?;

    let (mut parameters, mut buffers) = (Vec::new(), Vec::new());
    for argument in arguments {
        if let Ok(number) = argument.parse::<u64>() {
            parameters.extend(number.to_le_bytes());
            continue;
        }
        let bytes = fs::read(argument)?;
        let address = driver.allocate(bytes.len())?;
        // SAFETY: the simulator checks every access.
        unsafe { driver.copy_to_device(address, &bytes, stream)? };
        parameters.extend(address.to_le_bytes());
        buffers.push((argument, address, bytes));
    }
    // SAFETY: as above.
    unsafe { driver.launch(function, &launch, stream, &parameters)? };
    for (path, address, mut bytes) in buffers {
        // SAFETY: as above.
        unsafe { driver.copy_to_host(&mut bytes, address, stream)? };
        fs::write(path, bytes)?;
    }
    Ok(())
}

fn main() -> ExitCode {
    let Err(error) = run(&env::args().skip(1).collect::<Vec<_>>()) else {
        return ExitCode::SUCCESS;
    };
    eprintln!("{error}");
    ExitCode::FAILURE
}
