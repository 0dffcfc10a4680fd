"""Dialect detection and parsing of delimited text files."""

import csv
import io
import random
import subprocess
import sys

import pytest

from inputs.fixtures import generate_words
from typicality import InputError, TypicalityError

WORDS = ["it's", "good,", "dull;", '"fine"', "a|b", "5", "film", "so", "C:\\a\\", "https://a.org/"]
MULTILINE_SUFFIX = "\n(cm)"
CELL_GENERATORS = {
    "integer": lambda rng: str(rng.randrange(500)),
    "decimal_point": lambda rng: f"{rng.gauss(0, 30):.2f}",
    "decimal_comma": lambda rng: f"{rng.gauss(0, 30):.2f}".replace(".", ","),
    "category": lambda rng: rng.choice(["red", "dark blue", "O'Neil", "Paris, TX"]),
    "words": lambda rng: " ".join(rng.choices(WORDS, k=rng.randrange(3, 9))),
    "multiline": lambda rng: "\n\n".join(rng.choices(WORDS, k=2)),
    "list": lambda rng: str(rng.sample(range(9), 4)),
    "time": lambda rng: f"2021-03-{rng.randrange(10, 28)} 10:30:00",
}


@pytest.mark.parametrize("seed", range(100))
def test_random_csv_writer_output_round_trips(read_rows, seed):
    rng = random.Random(seed)
    kinds = rng.sample([*CELL_GENERATORS], rng.randrange(1, 5))
    kinds.insert(rng.randrange(len(kinds) + 1), "integer")
    rows = [
        [
            f"{kind}{rng.choice(['', ' name', ' (kg, net)', MULTILINE_SUFFIX])}{index}"
            for index, kind in enumerate(kinds)
        ]
    ]
    rows += [[CELL_GENERATORS[kind](rng) for kind in kinds] for _ in range(rng.choice([8, 40, 600]))]
    text = io.StringIO(newline="")
    text.write(rng.choice(["", "", "Survey results\n\n", "Survey, 2024\n\n", "# a note\n"]))
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting).writerows(rows)
    assert read_rows(text.getvalue()) == rows


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("plain_row_count", [3, 30_000])
def test_backslash_escaped_cells_round_trip(read_rows, delimiter, plain_row_count):
    cells = ["plain"] * plain_row_count + [f"a{delimiter}b", "two\nlines", 'a "b" c', "C:\\a\\"]
    rows = [["text", "n"], *([cell, str(row)] for row, cell in enumerate(cells))]
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter, quoting=csv.QUOTE_NONE, escapechar="\\").writerows(rows)
    assert read_rows(text.getvalue() + f"\\N{delimiter}0") == [*rows, ["\\N", "0"]]


@pytest.mark.parametrize(("header", "row"), [("text\n", "a film\n"), ("text,kind\n", "a film,good\n")])
def test_ambiguous_note_requires_footer_option(read_rows, header, row):
    text = header + row * 8 + "\nSource: " + row
    with pytest.raises(InputError, match="footer=1 if"):
        read_rows(text)
    assert [len(read_rows(text, footer=line_count)) for line_count in (1, 0)] == [9, 10]


@pytest.mark.parametrize(
    ("delimiter", "raw_cell", "cell"),
    [(",", '"a,b"', "a,b"), (",", '"a \\"b\\" c"', 'a "b" c'), ("\t", '"a" b', '"a" b'), (" ", "  a", "a")],
)
def test_quoting_that_first_appears_after_the_head_is_parsed(read_rows, delimiter, raw_cell, cell):
    text = ("x y z\n" + "3 4 word\n" * 30_000).replace(" ", delimiter)
    assert read_rows(text + delimiter.join(["5", "6", raw_cell]))[-1] == ["5", "6", cell]


@pytest.mark.parametrize("delimiter", ["::", "\\t", "^"])
def test_explicit_delimiter_overrides_detection(read_rows, delimiter):
    text = "a,b c\n1,5 x\n2,5 y\n".replace(" ", delimiter.replace("\\t", "\t"))
    assert read_rows(text, delimiter=delimiter) == [["a,b", "c"], ["1,5", "x"], ["2,5", "y"]]


def test_ragged_row_error_reports_line_number(read_rows):
    with pytest.raises(InputError, match=r"Line: 6\b"):
        read_rows('Title\n\na,b,c\n1,2,3\n4,5,6\n7,"8,9"\n1,2,3\n')


def test_long_cells_and_wide_rows_round_trip(read_rows):
    for rows in (
        [["n", "text"], *([str(row), "word " * 40_000 + "end"] for row in range(3))],
        [[f"c{index}" for index in range(5000)], *([str(row)] * 5000 for row in range(3))],
    ):
        assert read_rows("\n".join(map(",".join, rows))) == rows


def test_long_cell_is_read_without_changing_the_csv_field_size_limit(read_rows):
    cell = "a line, of text\n" * 1000 + "end"
    original_limit = csv.field_size_limit(100)
    try:
        assert read_rows(f'n,text\n1,"{cell}"\n2,short\n') == [["n", "text"], ["1", cell], ["2", "short"]]
        assert csv.field_size_limit() == 100
    finally:
        csv.field_size_limit(original_limit)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("5,8;2,8\n6,0;2,2\n5,5;4,2\n", ["5,8", "2,8"]),
        ("1\tLee, Ann\n2\tWu, Bo\n3\tLi, Cy\n", ["1", "Lee, Ann"]),
        ("1,2,3,4,5,6,7,a;b\n2,3,4,5,6,7,8,c;d\n", [*"1234567", "a;b"]),
        ("'cat',1\n'dog',2\n'emu',3\n", ["cat", "1"]),
    ],
)
def test_tie_between_dialects_goes_to_well_formed_cells(read_rows, text, expected):
    assert read_rows(text, header=False)[1] == expected


def test_importing_the_reader_does_not_load_scipy():
    code = "import sys, typicality_service.inputs.readers.delimited; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_quotes_in_skipped_lines_drop_no_rows(read_rows):
    rows = [["h", "w"], ["170", "61"], ["181", "85"], ["165", "52"]]
    table = "".join(",".join(row) + "\n" for row in rows)
    assert read_rows('"Survey\n2024",\n' + table) == read_rows('"Iris" data\n' + table, skip=1) == rows


@pytest.mark.parametrize(
    "lines",
    [
        ["text", "well, it was good", "bad film", "sad, but true", "fine, I think", "yes, very much"],
        ["a photo of a cat", "a photo of a dog", "a photo of a bus"],
        ["Hello, how are you", "I am fine thanks", "It is a nice day", "Yes, it is", "See you later then"],
        [
            "the first is here",
            '"an opening quote',
            "a middle line here",
            'and a closing one"',
            "the last one",
        ],
        [*["a plain line", "and then another"] * 2000, '"Wow," she said.'],
    ],
)
def test_text_list_is_read_as_one_column(read_rows, lines):
    assert read_rows("\n".join(lines), "txt", header=False)[1:] == [[line] for line in lines]
    assert read_rows("\n".join(lines), "txt")[1:] == [[line] for line in lines if line != "text"]


@pytest.mark.parametrize(
    "template",
    [
        "{label},{vector}",
        "{vector},{label}",
        "{label},{vector},train",
        "{label}\t{vector}",
        "2023-01-05 10:00:0{label},{vector}",
    ],
)
def test_space_separated_vector_beside_label_is_one_cell(read_rows, template):
    rng = random.Random(0)
    vectors = [" ".join(map(str, rng.sample(range(256), 16))) for _ in range(60)]
    lines = [template.format(label=row % 7, vector=vector) for row, vector in enumerate(vectors)]
    assert read_rows("\n".join(lines))[1:] == [line.replace("\t", ",").split(",") for line in lines]


def test_ambiguous_comma_before_integers_requires_delimiter_option(read_rows):
    text = "".join(f"4,{row} 1 0 {row} 1 0 0 1\n" for row in (5, 2, 9, 7))
    with pytest.raises(InputError, match='delimiter=" " or ","'):
        read_rows(text)
    assert [read_rows(text, delimiter=delimiter)[1][0] for delimiter in " ,"] == ["4,5", "4"]


@pytest.mark.parametrize(
    ("template", "format", "width"),
    [
        ("a photo of {} cats", "txt", 1),
        ("aged {} years", "csv", 1),
        ("{0}.jpg {0} train", "txt", 3),
        ("{0}.jpg cat 0", "csv", 3),
        ("{0}.jpg cat", "txt", 2),
        ("2023-01-05 10:00:{0:02} door ON", "txt", 4),
        ("2023-01-05 10:00:{0:02}", "txt", 1),
        ("{0} 07:28 19:46", "txt", 3),
        ("epoch {0} loss 0.{0} acc 0.{0}", "txt", 6),
    ],
)
def test_spaces_split_columns_but_not_templated_text(read_rows, template, format, width):
    rows = read_rows("\n".join(map(template.format, range(2, 30))), format)
    assert (len(rows), len(rows[0])) == (29, width)


def test_single_double_colon_per_line_requires_delimiter_option(read_rows):
    text = "std::map\nstd::set\nfmt::print\nstd::map\n"
    with pytest.raises(InputError, match='delimiter="::"'):
        read_rows(text)
    assert [read_rows(text, delimiter=delimiter)[1] for delimiter in ("::", "\\t")] == [
        ["std", "map"],
        ["std::map"],
    ]


def test_wrapped_cell_in_printed_table_raises(read_rows):
    with pytest.raises(InputError, match="reports 2 rows, but 3 were read"):
        read_rows(" n | text\n---+------\n 1 | good+\n   | film\n 2 | bad\n(2 rows)\n")
    text = "| n | text |\n|---|------|\n| 1 | good |\n|   | film |\n| 2 | bad  |\n"
    with pytest.raises(InputError, match="beside empty cells in row 1"):
        read_rows(text)
    assert len(read_rows(text, delimiter="|")) == 4
    with pytest.raises(InputError, match="beside empty cells in row 1"):
        read_rows("|n|q|a|\n|---|---|---|\n|1|what is|it is|\n||it now|a cat|\n|2|who is|a dog|\n")


@pytest.mark.parametrize(
    ("text", "names", "first_row"),
    [
        ("country,1990,2000\nPeru,1.5,2.5\nChad,3.5,0.5\n", "country 1990 2000", "Peru 1.5 2.5"),
        ("400,402,404,406\n.1,.2,.3,.4\n.5,.6,.7,.8\n", "400 402 404 406", ".1 .2 .3 .4"),
        (",0\n0,0.51\n1,0.72\n2,0.33\n", " 0", "0 0.51"),
        ('"len" "supp"\n4,2 "VC"\n11,5 "OJ"\n7,3 "VC"\n', "len supp", "4,2 VC"),
        ("1.5\t2.5\n3.5\t\t4.5\n5.5\t6.5\n7.5\t8.5\n", "column0 column1", "1.5 2.5"),
        ("len supp\n4,2 VC\n11,5 OJ\n7,3 VC\n", "len supp", "4,2 VC"),
        ('1.5   8\t"a car"\n2.5   6\t"a bus"\n3.5   4\t"a van"\n', "column0 column1 column2", "1.5 8 a car"),
        ("3\nA B C\n1.jpg -1  1  1\n2.jpg  1 -1 -1\n3.jpg  1  1  1\n", " A B C", "1.jpg -1 1 1"),
        ('"a" "b"\n"1" 7.5 ""\n"2" 4.5 ""\n"3" 1.5 ""\n', " a b", "1 7.5 None"),
        ("sample,101,57\n" + "a,3,9\n" * 4, "sample 101 57", "a 3 9"),
        ('"a" "b"\n1.5  "Jan  1"\n2.5 "Jan 29"\n', "a b", "1.5 Jan  1"),
        ("left,right\na/1.jpg,a/2.jpg\na/3.jpg,a/4.jpg\n", "left right", "a/1.jpg a/2.jpg"),
        ("1,0.5,user\n" + "2,0.7,bot\n" * 4, "column0 column1 column2", "1 0.5 user"),
        ("MSFT,Jan 1 2000\nMSFT,Feb 1 2000\nIBM,Jan 1 2000\n", "column0 column1", "MSFT Jan 1 2000"),
        ("2024,,\na,b,c\n1,2,3\n4,5,6\n", "a b c", "1 2 3"),
        ("1,5 2,5\n3,5 4,5\n5,5 6,5\n", "column0 column1", "1,5 2,5"),
    ],
)
def test_header_and_first_row_of_edge_cases(read_rows, text, names, first_row):
    assert [" ".join(map(str, row)) for row in read_rows(text, "txt")[:2]] == [names, first_row]


def test_uniform_words_below_header_are_split_into_columns(read_rows):
    assert read_rows("colour size shape\n" + "red small round\n" * 12, "txt")[0] == [
        "colour",
        "size",
        "shape",
    ]


def test_words_with_tag_columns_are_split_into_columns(read_rows):
    rows = [
        [word, "VB" if len(word) % 2 else "NN", "B" if len(word) > 6 else "O"] for word in generate_words(30)
    ]
    assert read_rows("\n".join(map(" ".join, rows)), "txt")[1:] == rows
    company_names = [f"{word} {word} {tag}" for word, tag, _ in rows]
    assert read_rows("\n".join(company_names), "txt", header=False)[1:] == [
        [company_name] for company_name in company_names
    ]


@pytest.mark.parametrize(
    ("text", "row_count", "column_count"),
    [
        ("# my data\n12,340\n7,15\n300,2\n45,81\n", 4, 2),
        ("Unit price\n$ 1.50\n$ 2.75\n$ 3.10\n", 3, 1),
        ("Product name\nWidget 12\nGadget 7\nBolt 300\n", 3, 1),
        ("population\n12 345\n7 100\n300 250\n", 3, 1),
        ("0.1,0.2,0.3\n", 1, 3),
        ("0,1,2\n", 1, 3),
        ("a,b\n1,2\n\nx,3\n4,5\n6,7\n", 4, 2),
        ("q,a\n\nwhat is it that sits on the mat,a cat\nwho is it,a dog\n", 2, 2),
        ("review text\nGreat\nbb cc dd\n", 2, 1),
        ("q,a\nwhat is it,a cat\n\nwho is it,a dog\nwhy is it,no one knows\n", 3, 2),
        ("a,b\n1.5,2\n3.5,4,\n5.5,6\n7.5,8,\n9.5,1,\n", 5, 2),
        ("path,size\nC:\\a\\,5\nC:\\b\\,6\n", 2, 2),
        ("C:\\a\\,5,1\nC:\\b\\,6,2\n", 2, 3),
        ("2001:db8::1,5\n2001:db8::2,7\nfe80::3,6\n", 3, 2),
        ("a,b,c\n--,--,--\n1,2,3\n", 2, 3),
        ("depth\n-\n1\n2\n", 3, 1),
        ("Results\nx  y\n1.5   2.5\n3.5   4.5\n5.5   6.5\n7.5   8.5\n", 4, 2),
        ("text\na good film\na bad film\n(2 rows)\n", 2, 1),
        ("text\na good film\na bad film\nit was fine\n\na dull film\n", 4, 1),
        ("text\n\na good film\n\na bad film\n\nNote: a dull film\n", 3, 1),
        ('n,text\n1,good\n2,bad\n3,"so so\n\nVerdict: see it"\n', 3, 2),
        ("film,year\nUp,2009\nHer,2013\n\nDune: Part Two,2024\n", 3, 2),
        ("title\nsort a std::map\nis std::vector slow\nwhat is std::move\n", 3, 1),
        ("Blood type\nAB\n" + "A\nB\nO\n" * 4, 13, 1),
        ("Full Name,Role\nAnn,CEO\n" + "Bo,clerk\nCy,cook\n" * 6, 13, 2),
        ("text\n" + "1.  a fine film\n" * 5, 5, 1),
        (" value\n  5.71\n  2.69\n  3.10\n", 3, 1),
        ("text\na good film\n---\na bad film\n", 3, 1),
        ("0,1\ngood film,1\nbad film,0\nfine film,1\n", 3, 2),
        (",0,1\n7,good film,1\n2,bad film,0\n5,fine film,1\n", 3, 3),
        (",,x,y\ntrain,0,0.1,0.5\ntrain,1,0.3,0.2\ntest,0,0.7,0.9\n", 3, 4),
        (",f,neg\n31,m,pos\n45,f,neg\n22,m,neg\n", 4, 3),
        ("a.jpg,pug\nb.jpg,boxer\nc.jpg,beagle\nd.jpg,boxer\n", 4, 2),
        ("user1,pug\nuser2,boxer\nuser30,beagle\n", 3, 2),
        ("country,1800,1801,1802\nPeru,35,36,34\nChad,31,30,33\n", 2, 4),
        ("text,label\na good film,pos\na bad film,neg\n" * 2, 4, 2),
        ("a,b\n1,2\na,b\n3,4\n", 2, 2),
        ("33,run,0.69;\n17,walk,2.68;\n" * 4, 8, 3),
        ("19,5;\n7,25;\n3,1;\n", 3, 2),
        ("1\x010.5\x01a film\n" * 4, 4, 3),
        pytest.param(("# x y\n" + "1.5 2.5\n" * 30) * 2, 60, 2, id="concatenated NumPy files"),
        pytest.param(
            ('"x" "y"\n' + "".join(f'"{n}" 1.5 2.5\n' for n in range(1, 31))) * 2,
            60,
            3,
            id="concatenated R files",
        ),
        pytest.param(("loss\n" + "0.25\n" * 30) * 2, 60, 1, id="concatenated numeric columns"),
        ("3 2\nthe 0.1 0.2\nof 0.3 0.4\nand 0.5 0.6\n", 3, 3),
        ("Angola,,\n" + "Peru,3,4\nChad,5,6\n" * 3 + "Mali,,\n", 8, 3),
        ('"a" "b" "c"\n"1" "x" "" ""\n"2" "y" 1 2\n"3" "x" 3 4\n"4" "y" "" ""\n"5" "x" 5 6\n', 5, 4),
        ("Exports,,\nland,a,b\n" + "Peru,3,4\nChad,5,6\n" * 3 + "Mali,,\n", 7, 3),
        ("0,green,,,,,zero\n" + "26,black,even,high,3,35,zero\n3,red,odd,low,1,36,third\n" * 3, 7, 7),
        ("a,1,2,,,\n" + "b,1,2,3,4,5\n" * 4, 5, 6),
        ("A,B\n-,-\n+,-\n-,+\n+,+\n", 4, 2),
        ("0\n1\n0\n3+\n2\n", 5, 1),
        ("Y,Y\nY,Y\nN,N\n" * 8, 24, 2),
        ("1 or 2,low\n3,low\n4,high\n" * 8, 24, 2),
        ("a,b\r\n1,2\r\n3,4\r\n\x1a", 2, 2),
        ("text\r\na good film\r\na bad film\r\n\x1a", 2, 1),
        ("0,4.14\n" + "".join(f"{n}0,{n}59.5\n" for n in (1, 5, 3, 9, 7)), 6, 2),
        ("10,0\n31,2\n22,1\n", 3, 2),
        ("Why?,What else?\nit is fun,not much\nfor work,more tea\nno idea,a break\n", 3, 2),
        pytest.param(
            "rare," + "word " * 50 + "\n" + "usual,a text\nother,the text\n" * 2, 5, 2, id="a long text"
        ),
        pytest.param("\n" * 20_000 + "a,b\n1,2\n3,4\n", 2, 2, id="blank lines"),
        pytest.param(('7,cat,"' + "a line, of the text\n" * 1200 + 'end"\n') * 20, 20, 3, id="long cells"),
    ],
)
def test_table_shape_of_edge_cases(read_rows, text, row_count, column_count):
    names, *data_rows = read_rows(text)
    assert (len(data_rows), len(names)) == (row_count, column_count)


@pytest.mark.parametrize(
    ("fragment", "repeat_count", "message"),
    [("1.5,", 200_000, "columns"), ("word ", 2**22, "longer"), (",,\n", 2, "empty")],
)
def test_oversized_or_empty_input_raises(read_rows, fragment, repeat_count, message):
    with pytest.raises(TypicalityError, match=message):
        read_rows(fragment * repeat_count)


@pytest.mark.parametrize("seed", range(3))
def test_random_text_yields_table_or_input_error(read_rows, seed):
    rng = random.Random(seed)
    fragments = [*",,,;\t  |\n\n\n\n\"'#\\01-", "7", "2.5", "1990", "a", "b c", "NA", "\u00b2"]
    for _ in range(60):
        options = rng.choice([{}, {}, {"header": True}, {"skip": 1}, {"footer": 1}, {"delimiter": " "}])
        try:
            names, *rows = read_rows(
                "".join(rng.choices(fragments, k=rng.randrange(1, 30))), "txt", **options
            )
        except InputError:
            continue
        assert all(len(row) == len(names) and any(row) for row in rows)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_stray_carriage_return_does_not_end_row(read_rows, newline):
    texts = [f"the review of film {row}" for row in range(30)]
    written_texts = [text.replace(" ", "\r") if row == 7 else text for row, text in enumerate(texts)]
    assert read_rows(newline.join(["text", *written_texts])) == [["text"], *([text] for text in texts)]
    assert (
        len(read_rows(newline.join(["text", *texts, ""]) + "\r".join(texts))) == 61
    )  # followed by CR line endings


@pytest.mark.parametrize("line", ["84{0} F.3d 91{0}", "Jan {0} - Feb 2{0}"])
def test_numeric_phrase_requires_delimiter_option(read_rows, line):
    text = "\n".join(map(line.format, range(8)))
    with pytest.raises(InputError, match="several cells or one"):
        read_rows(text)
    assert read_rows(text, delimiter=",", header=False)[1] == [line.format(0)]
