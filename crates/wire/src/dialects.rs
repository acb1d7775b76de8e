//! Translating between a client's dialect and the node's own messages, by their fields' names. Pure.
//! `proto/dialects` has the differences.

use std::sync::{LazyLock, OnceLock};

use model::dialect::{Candidates, Dialect};
use prost::Message;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, ReflectMessage, Value};
use strum::VariantArray;

/// Of the unknown fields in one request.
const MAX_COUNTED: usize = 16;

/// A `FileDescriptorSet` of every message and service.
pub fn encoded_descriptors(dialect: Dialect) -> &'static [u8] {
    match dialect {
        Dialect::A => include_bytes!(concat!(env!("OUT_DIR"), "/descriptors-a.bin")),
        Dialect::B => include_bytes!(concat!(env!("OUT_DIR"), "/descriptors-b.bin")),
        Dialect::C => include_bytes!(concat!(env!("OUT_DIR"), "/descriptors-c.bin")),
    }
}

/// Each is read when it is first needed. build.rs has read the same bytes, so none is ever empty.
pub fn descriptors(dialect: Dialect) -> &'static DescriptorPool {
    static POOLS: [OnceLock<DescriptorPool>; Dialect::VARIANTS.len()] = [const { OnceLock::new() }; _];
    POOLS[dialect as usize]
        .get_or_init(|| DescriptorPool::decode(encoded_descriptors(dialect)).unwrap_or_default())
}

/// The node's own form, in which its services get requests and give replies.
pub fn own_descriptors() -> &'static DescriptorPool {
    static POOL: LazyLock<DescriptorPool> = LazyLock::new(|| {
        DescriptorPool::decode(&include_bytes!(concat!(env!("OUT_DIR"), "/descriptors-own.bin"))[..])
            .unwrap_or_default()
    });
    &POOL
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the request is not a {0} of any version that this node knows")]
    Malformed(String),
    #[error(
        "field {1} of {0} is unknown to this node, and may be a limit, so nothing was created. \
         Upgrade holdfast, or use a version of the SDK from 0.7.0 to 0.12.1"
    )]
    Unknown(String, u32),
    #[error("holdfast does not serve {0}, so nothing was created; leave it out of the request")]
    Unserved(String),
}

pub struct Reading {
    /// The dialects that the request can have been written in.
    pub sign: Candidates,
    /// The request in the node's own form.
    pub own: Result<Vec<u8>, Refusal>,
}

/// Reads a create request, of the type `own`, in each of `candidates`. None of it is ever dropped.
pub fn read_request(
    own: &MessageDescriptor,
    bytes: &[u8],
    candidates: Candidates,
) -> Result<Reading, Refusal> {
    let read = |dialect| {
        let descriptor = descriptors(dialect).get_message_by_name(own.full_name())?;
        let message =
            DynamicMessage::decode(descriptor, bytes).ok().filter(|it| !has_image_for_template(it))?;
        Some((dialect, message))
    };
    let (mut sign, mut translated, mut leftovers) = (Vec::new(), None, Vec::new());
    for (dialect, message) in candidates.iter().filter_map(read) {
        let unknown = unknown_fields(&message);
        if unknown.is_empty() {
            sign.push(dialect);
            translated.get_or_insert_with(|| whole(&message, own.parent_pool()));
        }
        leftovers.push(unknown);
    }
    // The dialect that knows the most of it is the best witness.
    let unknown = leftovers.into_iter().min_by_key(Vec::len).into_iter().flatten().next();
    let own = translated.ok_or_else(|| unknown.unwrap_or_else(|| Refusal::Malformed(own.name().into())))?;
    Ok(Reading { sign: sign.into_iter().collect(), own })
}

fn whole(request: &DynamicMessage, pool: &DescriptorPool) -> Result<Vec<u8>, Refusal> {
    let mut lost = None;
    let translated = translate(request, pool, &mut lost);
    lost.map_or_else(|| Ok(translated.encode_to_vec()), |field| Err(Refusal::Unserved(field)))
}

/// Rewrites a reply of the type `own`. `dialects` has one for each environment or run in it, in order.
pub fn write_reply(own: &MessageDescriptor, bytes: &[u8], dialects: &[Dialect]) -> Option<Vec<u8>> {
    let mut reply = DynamicMessage::decode(own.clone(), bytes).ok()?;
    let (mut written, mut dialects) = (Vec::new(), dialects.iter());
    for field in own.fields().filter(|field| field.kind().as_message().is_some()) {
        for item in reply.take_field(&field).iter().flat_map(messages_in) {
            let translated = translate(item, descriptors(*dialects.next()?), &mut None);
            prost::encoding::message::encode(field.number(), &translated, &mut written);
        }
    }
    written.extend(reply.encode_to_vec());
    Some(written)
}

/// Dialect C has an image where the others have a template's id, and the image may pass for text.
/// Its first byte is a field's tag, with which no name starts.
fn has_image_for_template(request: &DynamicMessage) -> bool {
    let spec = request.get_field_by_name("spec");
    let id = spec.as_deref().and_then(|spec| spec.as_message()?.get_field_by_name("template_id"));
    id.as_deref().and_then(Value::as_str).is_some_and(|id| id.starts_with(char::is_control))
}

fn messages_in(value: &Value) -> impl Iterator<Item = &DynamicMessage> {
    value.as_list().unwrap_or(std::slice::from_ref(value)).iter().filter_map(Value::as_message)
}

fn unknown_fields(message: &DynamicMessage) -> Vec<Refusal> {
    let own = message
        .unknown_fields()
        .map(|field| Refusal::Unknown(message.descriptor().name().into(), field.number()));
    let inner = message.fields().flat_map(|(_, value)| messages_in(value)).flat_map(unknown_fields);
    own.chain(inner).take(MAX_COUNTED).collect()
}

/// `lost` gets the name of the first field that `pool` has no place for.
fn translate(message: &DynamicMessage, pool: &DescriptorPool, lost: &mut Option<String>) -> DynamicMessage {
    let descriptor = pool.get_message_by_name(message.descriptor().full_name());
    let mut translated = DynamicMessage::new(descriptor.unwrap_or_else(|| message.descriptor()));
    for (field, value) in message.fields() {
        let value = translate_value(value, pool, lost);
        if translated.try_set_field_by_name(field.name(), value).is_err() {
            lost.get_or_insert_with(|| field.name().into());
        }
    }
    translated
}

fn translate_value(value: &Value, pool: &DescriptorPool, lost: &mut Option<String>) -> Value {
    match value {
        Value::Message(message) => Value::Message(translate(message, pool, lost)),
        Value::List(items) => {
            Value::List(items.iter().map(|item| translate_value(item, pool, lost)).collect())
        }
        other => other.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::{Dialect::*, *};
    use crate::pb::environment as pb;

    const CREATE_ENVIRONMENT: &str = "axern.control.environment.v1.CreateEnvironmentRequest";
    const CREATE_RUN: &str = "axern.control.run.v1.CreateRunRequest";

    /// A field that is a message, or text.
    fn field(number: u32, content: impl AsRef<[u8]>) -> Vec<u8> {
        let mut bytes = Vec::new();
        prost::encoding::bytes::encode(number, &content.as_ref().to_vec(), &mut bytes);
        bytes
    }

    type Own = Result<Vec<u8>, Refusal>;

    fn read(name: &str, bytes: &[u8]) -> Result<(Vec<Dialect>, Own), Refusal> {
        let own = own_descriptors().get_message_by_name(name).unwrap();
        read_request(&own, bytes, Candidates::default()).map(|it| (it.sign.iter().collect(), it.own))
    }

    #[test]
    fn an_image_is_found_in_either_place_however_long_its_name() {
        for name in ["a".to_owned(), "a".repeat(126), "a".repeat(300)] {
            for (number, dialects) in [(4, &[A, B][..]), (2, &[C])] {
                let (sign, own) =
                    read(CREATE_ENVIRONMENT, &field(1, field(number, field(1, &name)))).unwrap();
                let spec = pb::CreateEnvironmentRequest::decode(&own.unwrap()[..]).unwrap().spec.unwrap();
                assert_eq!(
                    (&sign[..], &*spec.template_id, spec.image.unwrap().r#ref),
                    (dialects, "", name.clone())
                );
            }
        }
        assert_eq!(read(CREATE_ENVIRONMENT, &field(1, field(2, "python311"))).unwrap().0, [A, B]);
    }

    #[test]
    fn a_later_field_is_a_sign_and_is_carried_over() {
        let with = |number| read(CREATE_RUN, &field(3, field(number, ""))).unwrap();
        assert_eq!(with(11), (vec![B, C], Ok(field(3, field(11, "")))));
        assert_eq!(with(12), (vec![C], Ok(field(3, field(12, "")))));
    }

    #[test]
    fn an_unknown_field_is_refused_at_any_depth() {
        let refusal = |name, bytes: Vec<u8>| read(name, &bytes).unwrap_err();
        assert_eq!(refusal(CREATE_RUN, field(9, "")), Refusal::Unknown("CreateRunRequest".into(), 9));
        assert_eq!(
            refusal(CREATE_RUN, field(3, field(10, field(7, "")))),
            Refusal::Unknown("ImageMount".into(), 7)
        );
        for number in [2, 4] {
            let source = [field(1, "app"), field(9, "")].concat();
            let expected = Refusal::Unknown("EnvironmentImageSource".into(), 9);
            assert_eq!(refusal(CREATE_ENVIRONMENT, field(1, field(number, source))), expected);
        }
    }

    proptest::proptest! {
        #[test]
        fn what_is_accepted_reads_back_as_itself(inner in proptest::collection::vec(0_u8..0x70, 0..8)) {
            for (name, number) in [(CREATE_ENVIRONMENT, 1), (CREATE_RUN, 3)] {
                if let Ok((_, Ok(own))) = read(name, &field(number, &inner)) {
                    assert_eq!(read(name, &own).unwrap().1.unwrap().len(), own.len());
                }
            }
        }
    }
}
