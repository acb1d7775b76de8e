//! Compiles the protobuf files (without protoc) and the static guest helper.

use std::{env, error::Error, fs, path::Path, process::Command};

use protox::{
    file::File,
    prost_reflect::{DescriptorPool, prost_types::FileDescriptorProto},
};

const PROTOS: [&str; 7] = [
    "axern/control/admin/v1/node.proto",
    "axern/control/environment/v1/environment.proto",
    "axern/control/run/v1/run.proto",
    "axern/node/sandbox/v1/node.proto",
    "axern/private/control/node/v1/node.proto",
    "axern/private/node/lifecycle/v1/lifecycle.proto",
    "holdfast/agent/v1/agent.proto",
];

/// Each builds on the one before; see proto/dialects/README.
const DIALECTS: [&str; 3] = ["a", "b", "c"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = env::var("OUT_DIR")?;
    compile_protos(Path::new(&out))?;
    compile_guest_helper(Path::new(&out))
}

fn compile_protos(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut compiler = protox::Compiler::new(["proto"])?;
    compiler.include_imports(true).open_files(PROTOS)?;
    let mut descriptors = compiler.file_descriptor_set();
    for dialect in DIALECTS {
        for file in &mut descriptors.file {
            let name = Path::new(file.name()).file_name().ok_or("a proto file has no name")?;
            let changes = Path::new("proto/dialects").join(dialect).join(name);
            if changes.exists() {
                apply(File::open(file.name(), &changes)?.file_descriptor_proto(), file);
            }
        }
        // This resolves the names of types, and fails on a number that is used twice.
        let pool = DescriptorPool::from_file_descriptor_set(descriptors.clone())?;
        fs::write(out.join(format!("descriptors-{dialect}.bin")), pool.encode_to_vec())?;
    }
    tonic_prost_build::configure()
        .btree_map(".")
        .include_file("protos.rs")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}

fn apply(changes: &FileDescriptorProto, file: &mut FileDescriptorProto) {
    file.enum_type.extend(changes.enum_type.clone());
    for changed in &changes.message_type {
        let Some(message) = file.message_type.iter_mut().find(|message| message.name == changed.name) else {
            file.message_type.push(changed.clone());
            continue;
        };
        message.field.retain(|old| {
            !changed.reserved_name.iter().any(|name| name == old.name())
                && !changed.field.iter().any(|new| new.name == old.name)
        });
        message.field.extend(changed.field.clone());
    }
}

/// The helper runs in images that have no libc, so it must be static. Cargo cannot link one
/// target of a package statically, and `cargo install` ignores `.cargo/config.toml`; hence the
/// direct call of rustc, and hence `src/guest` may use the standard library only.
fn compile_guest_helper(out: &Path) -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=src/guest");
    let module = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("src/guest/mod.rs");
    let root = out.join("guest_main.rs");
    fs::write(&root, format!("#[path = {module:?}] mod guest; fn main() {{ guest::main() }}"))?;

    let mut rustc = Command::new(env::var("RUSTC")?);
    rustc
        .args(["--edition=2024", "--crate-name=holdfast_guest", "--cap-lints=allow"])
        .args(["--target", &env::var("TARGET")?])
        .args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"])
        .args(["-Copt-level=s", "-Clto", "-Cpanic=abort", "-Cstrip=symbols"])
        .arg("-o")
        .args([&out.join("guest"), &root]);
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    if !rustc.status()?.success() {
        return Err(
            "cannot build the static guest helper; is the static C library (libc6-dev) installed?".into()
        );
    }
    Ok(())
}
