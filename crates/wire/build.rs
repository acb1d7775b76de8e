//! Compiles the protobuf files (without protoc).

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
};

use protox::{
    file::File,
    prost_reflect::{
        DescriptorPool,
        prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto, FileDescriptorSet},
    },
};

const SOURCES: &str = "../../proto";
const PROTOS: [&str; 11] = [
    "axern/control/admin/v1/node.proto",
    "axern/control/admin/v1/reliability.proto",
    "axern/control/environment/v1/environment.proto",
    "axern/control/run/v1/run.proto",
    "axern/control/secret/v1/secret.proto",
    "axern/control/tunnel/v1/tunnel.proto",
    "axern/node/sandbox/v1/node.proto",
    "axern/private/control/node/v1/node.proto",
    "axern/private/node/lifecycle/v1/lifecycle.proto",
    "axern/tunnel/v1/tunnel.proto",
    "holdfast/agent/v1/agent.proto",
];

/// These have no dialects, and no client is told of them.
const KUBELET: [&str; 2] = ["kubelet/device_plugin.proto", "kubelet/pod_resources.proto"];

/// Each builds on the one before; see proto/dialects/README.
const DIALECTS: [&str; 3] = ["a", "b", "c"];

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-changed={SOURCES}");
    let mut compiler = protox::Compiler::new([SOURCES])?;
    compiler.include_imports(true).open_files(PROTOS)?;
    let (mut descriptors, mut own) = (compiler.file_descriptor_set(), compiler.file_descriptor_set());
    // This resolves the names of types, and fails on a number that is used twice.
    let write = |name: &str, descriptors: &FileDescriptorSet| -> Result<_, Box<dyn Error>> {
        let pool = DescriptorPool::from_file_descriptor_set(descriptors.clone())?;
        fs::write(out.join(format!("descriptors-{name}.bin")), pool.encode_to_vec())?;
        Ok(pool)
    };
    for dialect in DIALECTS {
        for (file, own) in descriptors.file.iter_mut().zip(&mut own.file) {
            let package = file.package().rsplit('.').nth(1).unwrap_or_default();
            let changes =
                Path::new(SOURCES).join("dialects").join(dialect).join(package).with_extension("proto");
            let changes = changes.exists().then(|| File::open(file.name(), &changes)).transpose()?;
            if let Some(changes) = changes
                .filter(|changes| ["", file.package()].contains(&changes.file_descriptor_proto().package()))
            {
                apply(changes.file_descriptor_proto(), file, replace_fields);
                apply(changes.file_descriptor_proto(), own, add_fields);
            }
        }
        write(dialect, &descriptors)?;
    }
    let mut file: Vec<_> = write("own", &own)?.file_descriptor_protos().cloned().collect();
    file.extend(protox::compile(KUBELET, [SOURCES])?.file);
    tonic_prost_build::configure()
        .btree_map(".")
        .include_file("protos.rs")
        .compile_fds(FileDescriptorSet { file })?;
    Ok(())
}

fn apply(
    changes: &FileDescriptorProto,
    file: &mut FileDescriptorProto,
    change: fn(&mut DescriptorProto, &DescriptorProto),
) {
    file.dependency.extend(changes.dependency.clone());
    for changed in &changes.enum_type {
        match file.enum_type.iter_mut().find(|known| known.name == changed.name) {
            Some(known) => known.value.extend(changed.value.clone()),
            None => file.enum_type.push(changed.clone()),
        }
    }
    for changed in &changes.message_type {
        match file.message_type.iter_mut().find(|known| known.name == changed.name) {
            Some(known) => change(known, changed),
            None => file.message_type.push(changed.clone()),
        }
    }
    for service in &mut file.service {
        let added = changes.service.iter().filter(|changed| changed.name == service.name);
        service.method.extend(added.flat_map(|changed| changed.method.clone()).collect::<Vec<_>>());
    }
}

fn replace_fields(message: &mut DescriptorProto, changed: &DescriptorProto) {
    message.field.retain(|old| {
        !changed.reserved_name.iter().any(|name| name == old.name())
            && !changed.field.iter().any(|new| new.name == old.name)
    });
    message.field.extend(changed.field.clone());
}

fn add_fields(message: &mut DescriptorProto, changed: &DescriptorProto) {
    for new in &changed.field {
        if message.field.iter().all(|old| old.name != new.name) {
            let number =
                (new.number()..).find(|number| message.field.iter().all(|old| old.number() != *number));
            message.field.push(FieldDescriptorProto { number, ..new.clone() });
        }
    }
}
