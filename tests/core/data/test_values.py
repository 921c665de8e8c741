"""Numbers, dates and bands as people write them, at a server and at a site that writes others."""

import math

import numpy as np
import pandas as pd
import pytest

from fedthorn.core.data.splits import load_site
from fedthorn.core.errors import InputError
from tests.core.data.test_tables import as_server, everything, scenario_for, write


def table(folder, cells, name="site.tsv"):
    rows = "".join(f"{cell}\t{'ab'[n % 2]}\n" for n, cell in enumerate(cells))
    return write(folder, f"x\toutcome\n{rows}", name)


def at_site(folder, servers, own, *pairs):
    """The site's inputs, before they are scaled."""
    server = table(folder, servers * 4, "server.tsv")
    schema, scenario = as_server(server, *pairs).schema, scenario_for(server, *pairs)
    return load_site(scenario, schema, 0, str(table(folder, own))).source.values


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "12", "-1,000,000"], [1234.5, 12, -1e6]),
        (["1.234,5", ",5", "1,5E-3"], [1234.5, 0.5, 0.0015]),
        (["1\u202f234,5", "2\xa0000", "3 000"], [1234.5, 2000, 3000]),
        (["1'234.5", "12,34,567"], [1234.5, 1234567]),
        (["(1.5)", "2-", "\u22123", "\uff14"], [-1.5, -2, -3, 4]),
        (["12,5 %", "-3%"], [0.125, -0.03]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
    ],
)
def test_numbers(tmp_path, cells, expected):
    values = as_server(table(tmp_path, cells)).source.values
    assert values[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("servers", "own", "expected"),
    [
        (["900", "2500"], ["1.326", "2.500"], [1326, 2500]),
        (["0.9", "2.5"], ["1.326", "2.500"], [1.326, 2.5]),
        (["900", "2500"], ["1,326"], [1326]),
        (["0.9", "2.5"], ["1,326"], [1.326]),
        (["10", "30"], ["12%"], [12]),
        (["0.1", "0.3"], ["12%"], [0.12]),
    ],
)
def test_the_servers_mean_settles_what_a_sites_file_leaves_open(tmp_path, servers, own, expected):
    assert at_site(tmp_path, servers, own)[:, 0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("servers", "own", "complaint"),
    [
        (["40", "50"], ["1,326"], "'1,326' could be a fraction or 1326"),
        (["1", "5"], ["3", "2", "1.200"], "could be a fraction or 1200"),
        (["1", "5"], ["1.5", "2.5", "1,5"], "row 4, column 'x': '1,5' is not a number"),
        (["1", "5"], ["1", "2", "3%"], "'3%' is not a number"),
        ([f"{n} kg" for n in range(20)], ["9 lb"], "is in lb, but the federation's is in kg"),
        ([*map(str, range(20)), "<5"], ["1"], "'<5' is not a number"),
        (["13/04/2025"], ["03/04/2025"], r"day or the month.*data\.day_first"),
        (["2025-01-01"], ["13/04/2025", "14/04/2025", "04/15/2025"], "row 4.* is not a date"),
        (["2025-01-01"], ["2025-02-30"], "'2025-02-30' is not a date"),
        (["2025-01-01"], ["45623"], "'45623' is not a date"),
    ],
)
def test_what_is_still_open_is_refused(tmp_path, servers, own, complaint):
    with pytest.raises(InputError, match=complaint):
        at_site(tmp_path, servers, own)


def test_labels_in_percent_never_meet_plain_ones(tmp_path):
    server = write(tmp_path, "x;outcome\n1;12.5\n2;20\n", "server.csv")
    site = write(tmp_path, "x;outcome\n1;12.5%\n")
    with pytest.raises(InputError, match="% sign either here or at the server"):
        load_site(scenario_for(server), as_server(server).schema, 0, str(site))


@pytest.mark.parametrize(
    "bands",
    [["18-29", "30\u201349", "50+"], ["0", "1", "3+"], ["(0, 18]", "(18, 65]"], ["<5", "≥5"]],
)
def test_bands_are_categories(tmp_path, bands):
    assert as_server(table(tmp_path, bands * 4)).schema.columns[0].categories == bands


def test_a_dates_inputs_by_hand(tmp_path):
    days = 55 * 365 + 14 + 31 + 28 + 31 + 2  # 3 April 2025, after 14 leap days
    turn = 2 * math.pi * days / 365.2425
    expected = [days, math.sin(turn), math.cos(turn), 0, 1]  # a Thursday, as 1 January 1970 was
    # The server has no times, so a site's do not count.
    (found,) = at_site(tmp_path, ["2024-01-01", "2025-06-01"], ["2025-04-03 18:00"])
    assert found.tolist() == pytest.approx(expected, abs=1e-6)
    (found,) = at_site(tmp_path, ["08:00", "14:30"], ["6:00 PM"])
    assert found.tolist() == pytest.approx([0.75, -1, 0], abs=1e-6)


@pytest.mark.parametrize(
    "style",
    [
        *("%Y-%m-%dT%H:%M:%S.%f", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%m/%d/%y %I:%M:%S %p"),
        *("%d.%m.%Y, %H:%M", "%d%b%Y:%H:%M:%S", "%B %d, %Y %H:%M", "%Y-%m-%d %H:%M%z"),
    ],
)
def test_moments_agree_with_pandas(tmp_path, style):
    minutes = np.random.default_rng(0).integers(-15_000_000, 30_000_000, 100)
    moments = pd.to_datetime(minutes, unit="m", utc=True)
    written = (moments.tz_convert("-03:30") if "%z" in style else moments).strftime(style)
    values = as_server(table(tmp_path, written)).source.values
    np.testing.assert_allclose(values[:, 0], minutes / 1440, rtol=1e-6)
    np.testing.assert_allclose(values[:, 5], np.sin(2 * np.pi * minutes / 1440), atol=1e-6)


@pytest.mark.parametrize(
    ("own", "day_first"),
    [
        (["03/04/2025"], "true"),
        (["04/03/2025"], "false"),
        (["04/03/2025", "04/13/2025"], "true"),
        (["03.04.2025"], "false"),
        (["3. April 2025"], "false"),
        (["3 avr. 2025"], "false"),
        (["20250403"], "true"),
    ],
)
def test_a_files_own_order_comes_before_the_key(tmp_path, own, day_first):
    assert at_site(tmp_path, ["2025-01-01"], own, f"data.day_first={day_first}")[0, 0] == 20181


def test_another_column_can_show_the_order(tmp_path):
    file = write(tmp_path, "a,b,outcome\n" + "04/03/2025,04/13/2025,x\n04/03/2025,1/1/2025,y\n")
    assert as_server(file).source.values[0, 0] == 20181


def test_a_missing_date_is_the_mean_in_no_season_and_only_the_days_are_scaled(tmp_path):
    file = table(tmp_path, ["2025-01-01", "2025-01-03", "NA"] * 4)
    inputs, _ = everything(as_server(file, "data.fill_missing=true"))
    assert inputs[2].tolist() == [0] * 5 and inputs[:2, 0].tolist() == pytest.approx(
        [-1.22, 1.22], 0.01
    )
