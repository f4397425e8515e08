//! What the first release stored opens whole.

use nodegraft_hub::control::ipam::ClaimSpec;
use nodegraft_hub::control::pools::PoolUsage;
use nodegraft_hub::key_file::KeyFile;
use test_support::formats::assert_kept;

#[test]
fn claims_pools_and_the_hubs_key_open_whole() {
    assert_kept::<ClaimSpec>("1/overlay-claim.json");
    assert_kept::<PoolUsage>("1/overlay-pool.json");
    assert_kept::<KeyFile>("1/hub-key.json");
}
