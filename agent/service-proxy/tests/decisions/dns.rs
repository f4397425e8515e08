//! What the node answers for the cluster's names.

use hickory_resolver::proto::op::{Message, Query, ResponseCode};
use hickory_resolver::proto::rr::{Name, RecordType};
use nodegraft_service_proxy::catalog::Catalog;
use nodegraft_service_proxy::dns::{Outcome, Zone, parse_request, response};
use serde_json::json;

use crate::shop::*;

fn catalog() -> Catalog {
    let mut catalog = with_till(json!({}), ready(&[OWN]));
    let mut members = ready(&[OWN, CLOUD, PEER]);
    members[0]["hostname"] = "db-0".into();
    members[1]["hostname"] = "db-1".into();
    add(&mut catalog, "shop/db", json!({"clusterIP": "None"}), members);
    for (name, target) in [
        ("shop/pay", "pay.example.com"),
        ("shop/cash", "till.shop.svc.edge.test."),
        ("shop/loop", "loop.shop.svc.edge.test"),
    ] {
        let spec = json!({"type": "ExternalName", "externalName": target, "clusterIP": null});
        add(&mut catalog, name, spec, Vec::new());
    }
    catalog
}

fn ask(name: &str, kind: RecordType) -> String {
    let mut request = Message::query();
    request.add_query(Query::query(Name::from_ascii(name).unwrap(), kind));
    let request = parse_request(&request.to_vec().unwrap()).unwrap();
    let zone = Zone { domain: "edge.test", catalog: &catalog(), reach: &cut_off() };
    match zone.answer(&request) {
        Outcome::Forward => "forwarded".into(),
        Outcome::Alias(_, target) => format!("forwarded as {target}"),
        Outcome::Answer(answer) if answer.answers.is_empty() => {
            format!("{:?}", answer.metadata.response_code)
        }
        Outcome::Answer(answer) => {
            Vec::from_iter(answer.answers.iter().map(|record| record.data.to_string())).join(", ")
        }
    }
}

#[test]
fn each_kind_of_name_has_its_records() {
    use RecordType::{A, AAAA, CNAME, PTR, SRV};
    for (name, kind, expected) in [
        ("Till.SHOP.svc.edge.test", A, "172.20.0.7"),
        ("till.shop.svc.edge.test", AAAA, "NoError"),
        ("_web._tcp.till.shop.svc.edge.test", SRV, "0 100 80 till.shop.svc.edge.test."),
        ("_web._udp.till.shop.svc.edge.test", SRV, "NXDomain"),
        ("db.shop.svc.edge.test", A, "10.160.0.2, 10.160.1.2"),
        ("db-0.db.shop.svc.edge.test", A, OWN),
        ("db-1.db.shop.svc.edge.test", A, CLOUD),
        ("db-2.db.shop.svc.edge.test", A, "NXDomain"),
        (
            "_web._tcp.db.shop.svc.edge.test",
            SRV,
            "0 100 8080 db-0.db.shop.svc.edge.test., 0 100 8080 10-160-1-2.db.shop.svc.edge.test.",
        ),
        ("10-160-1-2.db.shop.svc.edge.test", A, PEER),
        ("10-1-2-3.shop.pod.edge.test", A, "10.1.2.3"),
        ("cash.shop.svc.edge.test", A, "till.shop.svc.edge.test., 172.20.0.7"),
        ("pay.shop.svc.edge.test", A, "forwarded as pay.example.com."),
        ("pay.shop.svc.edge.test", CNAME, "pay.example.com."),
        ("loop.shop.svc.edge.test", A, "ServFail"),
        ("7.0.20.172.in-addr.arpa", PTR, "till.shop.svc.edge.test."),
        ("2.0.160.10.in-addr.arpa", PTR, "db-0.db.shop.svc.edge.test."),
        ("9.1.168.192.in-addr.arpa", PTR, "forwarded"),
        ("shop.svc.edge.test", A, "NoError"),
        ("example.com.shop.svc.edge.test", A, "NXDomain"),
        ("till.shop.svc.cluster.local", A, "forwarded"),
    ] {
        assert_eq!(ask(name, kind), expected, "{kind} {name}");
    }
}

#[test]
fn what_is_no_query_gets_no_answer() {
    let answer = response(&Message::query(), ResponseCode::NoError);
    assert!(parse_request(&answer.to_vec().unwrap()).is_none());
    assert!(parse_request(b"\x00\x01").is_none());
}
