//! What the assembler made of a kernel, which the simulator cannot see.

use std::fs;
use std::process::Command;

use ferrogemm::internals::{BuildOptions, KernelSpec, compile, nvrtc};

/// The machine code of a kernel, which must have no spills and no warnings.
pub fn clean_cubin(kernel: &impl KernelSpec, capability: (u32, u32)) -> Vec<u8> {
    let artifact = compile(kernel, capability, BuildOptions::default());
    let artifact = artifact.unwrap_or_else(|error| panic!("{error}"));
    let report = artifact.report().unwrap();
    assert!(report.is_clean() && report.stack_bytes == 0, "{}: {report:?}", kernel.name());
    artifact.cubin
}

/// Demands no spills, no instruction that the assembler is known to get wrong, and these opcodes.
pub fn assert_machine_code(kernel: &impl KernelSpec, capability: (u32, u32), opcodes: &[&str]) {
    let (name, code) = (kernel.name(), disassemble(&clean_cubin(kernel, capability)));
    assert_eq!(code.lines().find(|line| is_clamp_that_compares(line)), None, "{name}");
    for opcode in opcodes {
        assert!(code.contains(&format!(" {opcode}")), "{name} has no {opcode}");
    }
}

/// ptxas fuses `clamp(x, 0, c) == c` into one instruction, whose predicate is then `x <= c`.
fn is_clamp_that_compares(line: &str) -> bool {
    let Some((_, operands)) = line.split_once("VIMNMX.RELU") else { return false };
    let mut predicates = operands.split(',').skip(1).take(2).map(str::trim);
    predicates.any(|operand| operand.starts_with('P') && operand != "PT")
}

fn disassemble(cubin: &[u8]) -> String {
    let beside_nvrtc =
        nvrtc(None).unwrap().path.ancestors().nth(2).map(|root| root.join("bin/nvdisasm"));
    let program = beside_nvrtc.filter(|path| path.exists()).unwrap_or("nvdisasm".into());
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, cubin).unwrap();
    let output = Command::new(program).arg("--print-code").arg(file.path()).output();
    let output = output.expect("this test needs nvdisasm, which scripts/setup installs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into_owned()
}
