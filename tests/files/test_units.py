import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardsim.errors import ArgumentError
from shardsim.files.units import parse_bytes, parse_bytes_per_second, parse_flops, parse_seconds


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_bytes, "70 GiB", 70 * 2**30),
        (parse_bytes, "70gib", 70 * 2**30),
        (parse_bytes, "70Gi", 70 * 2**30),
        (parse_bytes, "1.5\xa0GB", 1.5e9),
        (parse_bytes, "8 Gbit", 1e9),
        (parse_bytes, "512 bytes", 512),
        (parse_bytes, 8e10, 8e10),
        (parse_bytes_per_second, "25 GB/s", 25e9),
        (parse_bytes_per_second, "200 Gb/s", 25e9),
        (parse_bytes_per_second, "200Gbps", 25e9),
        (parse_bytes_per_second, "1 GiB / s", 2**30),
        (parse_seconds, "5 µs", 5e-6),
        (parse_seconds, "1e-3", 1e-3),
        (parse_flops, "312 TFLOPS", 312e12),
        (parse_flops, "1 PFLOP/s", 1e15),
    ],
)
def test_quantities(parse, text, value):
    assert parse(text) == pytest.approx(value, rel=1e-12)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_bytes, "70 Gb", "could mean bits or bytes"),
        (parse_bytes, "70 gb", "could mean bits or bytes"),
        (parse_bytes_per_second, "25 gb/s", "could mean bits or bytes"),
        (parse_bytes, "70G", "powers of 1000 or of 1024"),
        (parse_bytes, "1,500 MB", "decimals or thousands"),
        (parse_bytes, "25 GB/s", "expected a size"),
        (parse_bytes_per_second, "25 GB", "expected a bandwidth"),
        (parse_bytes, -1, "expected a size"),
        (parse_bytes, True, "expected a size"),
        (parse_bytes, "1e999", "expected a size"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused(parse, text, message):
    with pytest.raises(ArgumentError, match=message):
        parse(text)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.text("019.,_e-+ kGiBbts/pİ\u212a", max_size=8))
def test_any_text_is_a_quantity_or_refused(text):
    for parse in parse_bytes, parse_bytes_per_second, parse_seconds, parse_flops:
        try:
            assert 0 <= parse(text) < float("inf")
        except ArgumentError as error:
            assert "expected" in str(error) or "could mean" in str(error)
