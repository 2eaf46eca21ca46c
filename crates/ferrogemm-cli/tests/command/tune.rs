use std::fs;

use ferrogemm::Gpu;
use tempfile::TempDir;

use crate::{command, finish};

fn kernel_of(folder: &TempDir, arguments: &str) -> String {
    let (out, _) = finish(&mut command(folder.path(), &format!("explain {arguments}")), 0);
    out.lines().find_map(|line| line.strip_prefix("kernel:")).unwrap().trim().into()
}

fn untuned_kernel_of(arguments: &str) -> String {
    kernel_of(&TempDir::new().unwrap(), arguments)
}

#[test]
fn a_stored_tiling_serves_its_own_shape_and_gpu() {
    let folder = TempDir::new().unwrap();
    let entries = "ferrogemm tuning 1\n\
                   132 50 3352 fp8 16 4096 7168 64x192\n\
                   132 50 3352 bf16 16 4096 7168 of_another_release\n";
    fs::write(folder.path().join("tuning.txt"), entries).unwrap();
    assert!(kernel_of(&folder, "16x4096x7168 --gpu h100").ends_with("_64x192"));
    for other in
        ["15x4096x7168 --gpu h100", "16x4096x7168 --gpu h200", "16x4096x7168 --gpu h100 --op bf16"]
    {
        assert_eq!(kernel_of(&folder, other), untuned_kernel_of(other), "{other}");
    }
}

#[test]
fn a_damaged_file_is_passed_over_reported_and_left_alone() {
    let folder = TempDir::new().unwrap();
    let (path, damaged) = (folder.path().join("tuning.txt"), "ferrogemm tuning 1\n132 50\n");
    fs::write(&path, damaged).unwrap();
    let shape = "16x4096x7168 --gpu h100";
    assert_eq!(kernel_of(&folder, shape), untuned_kernel_of(shape));
    for line in ["tune 16x128x128", "doctor"] {
        let (out, errors) = finish(&mut command(folder.path(), line), 1);
        assert!((out + &errors).contains("line 2 in"), "{line}");
    }
    assert_eq!(fs::read_to_string(path).unwrap(), damaged);
}

#[test]
fn tuning_stores_a_winner_or_asks_for_a_gpu() {
    let (folder, has_gpu) = (TempDir::new().unwrap(), Gpu::count() > 0);
    let mut tune = command(folder.path(), "tune 16x512x1024 --candidates 3");
    let (out, errors) = finish(&mut tune, i32::from(!has_gpu));
    if has_gpu {
        assert!(
            kernel_of(&folder, "16x512x1024").ends_with(out.split_whitespace().last().unwrap())
        );
    } else {
        assert!(errors.contains("driver") || errors.contains("GPU"), "{errors}");
    }
}

#[test]
fn stored_plans_serve_every_format_and_groups() {
    let folder = TempDir::new().unwrap();
    let entries = [
        ("--op mxfp4", "mxfp4", "mma_32x16_warps2_stages3"),
        // A tiled kernel for such formats also changes the route.
        ("--op mxfp8", "mxfp8", "64x192"),
        ("--op row:row", "token:row", "64x96"),
        ("--op fp8 --groups 8", "fp8/8", "64x112"),
        ("--op wgrad --groups 8", "wgrad/8", "64x96"),
    ];
    let kernels =
        || entries.map(|entry| kernel_of(&folder, &format!("16x512x1024 --gpu h100 {}", entry.0)));
    let untuned = kernels();
    let lines = entries.map(|(_, op, plan)| format!("132 50 3352 {op} 16 512 1024 {plan}\n"));
    fs::write(folder.path().join("tuning.txt"), format!("ferrogemm tuning 1\n{}", lines.concat()))
        .unwrap();
    for ((untuned, tuned), (.., plan)) in untuned.iter().zip(kernels()).zip(entries) {
        assert!(tuned.ends_with(plan) && !untuned.ends_with(plan), "{untuned}, then {tuned}");
    }
}

#[test]
fn tuning_covers_every_format_and_groups() {
    if Gpu::count() == 0 {
        return eprintln!("skipped: tuning needs a GPU");
    }
    let folder = TempDir::new().unwrap();
    for options in
        ["--op mxfp4", "--op nvfp4 --groups 4", "--op fp8 --groups 4", "--op wgrad --groups 4"]
    {
        let line = format!("tune 16x512x1024 --candidates 3 {options}");
        let (out, _) = finish(&mut command(folder.path(), &line), 0);
        let winner = out.split_whitespace().last().unwrap();
        assert!(kernel_of(&folder, &format!("16x512x1024 {options}")).ends_with(winner), "{out}");
    }
}

#[test]
fn zero_points_have_entries_of_their_own() {
    let folder = TempDir::new().unwrap();
    let plans = [("int4", "mma_48x8_warps2_stages2"), ("bf16:int4_zp", "mma_64x8_warps1_stages3")];
    let entries = plans.map(|(op, plan)| format!("132 50 3352 {op} 4 512 512 {plan}\n")).concat();
    fs::write(folder.path().join("tuning.txt"), format!("ferrogemm tuning 1\n{entries}")).unwrap();
    for (op, plan) in plans {
        let kernel = kernel_of(&folder, &format!("4x512x512 --gpu h100 --op {op}"));
        assert!(kernel.ends_with(plan), "{op}: {kernel}");
    }
}

#[test]
fn scales_for_whole_rows_have_entries_of_their_own() {
    let folder = TempDir::new().unwrap();
    let entries = "ferrogemm tuning 1\n\
                   132 50 3352 token:token 512 512 512 256x96\n\
                   132 50 3352 token:row 512 512 512 64x192\n";
    fs::write(folder.path().join("tuning.txt"), entries).unwrap();
    for (op, tile) in [("token:token", "_256x96"), ("row:row", "_64x192"), ("token:row", "_64x192")]
    {
        let kernel = kernel_of(&folder, &format!("512x512x512 --gpu h100 --op {op}"));
        assert!(kernel.ends_with(tile), "{op}: {kernel}");
    }
}
